"""Polygraphy's way of comparing runners, as a layer over ours."""
