"""Freeing the batch size of a model that was exported at a fixed one."""
