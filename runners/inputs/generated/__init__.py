"""Feeds that are generated from a model's graph."""
