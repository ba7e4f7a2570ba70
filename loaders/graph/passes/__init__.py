"""Passes over a `Graph`: the algorithms behind the steps."""
