"""Conversion between opsets, one version at a time."""
