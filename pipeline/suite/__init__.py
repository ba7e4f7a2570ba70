"""Whole config files as something to run or to plan: in one process, on a cluster or under pytest."""
