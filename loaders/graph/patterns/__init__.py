"""One matcher, and the notations that are compiled for it."""
