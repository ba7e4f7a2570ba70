"""Doing the work of configs in one process. The cache and the cluster build on this."""
