"""A model in files: weights that stay on disk, and reading and writing around them."""
