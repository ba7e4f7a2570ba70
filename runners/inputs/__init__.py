"""The feeds of a check: reading the user's, and generating others from the graph."""
