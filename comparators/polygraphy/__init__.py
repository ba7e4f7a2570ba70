"""Polygraphy's comparison API, implemented on top of onnxchain's."""
