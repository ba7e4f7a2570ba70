"""Finding the node where two sides part."""
