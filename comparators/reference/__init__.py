"""The first half of a check: running the reference, and recording its outputs as a baseline."""
