"""Measuring how much of a candidate's error its rounding explains."""
