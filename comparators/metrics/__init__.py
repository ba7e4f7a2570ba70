"""Error metrics and tolerances for comparing outputs."""
