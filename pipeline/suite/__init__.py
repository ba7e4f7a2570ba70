"""Whole config files: their matrices, and running their work in one process or on a cluster."""
