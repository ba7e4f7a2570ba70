"""Fusing the layers of a transformer into single ops."""
