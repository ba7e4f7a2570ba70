"""Record a model's intermediate tensors, by running it a few consecutive nodes (a window) at a time."""
