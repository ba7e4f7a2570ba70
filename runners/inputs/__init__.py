"""Feeds, the input values that a check runs a model on: read from the user's files, or generated from the graph."""
