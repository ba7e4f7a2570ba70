"""Shrinking a failure to the smallest model that shows it."""
