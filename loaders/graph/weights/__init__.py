"""Weights that stay on disk: ranges of files, the store that maps tensors to them, atomic writes and locks."""
