"""The second half of a check: running the candidate along the baseline, and judging its outputs."""
