"""Reduce a failure to the smallest model that reproduces it."""
