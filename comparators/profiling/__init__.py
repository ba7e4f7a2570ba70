"""Where a model spends its time and memory, and why."""
