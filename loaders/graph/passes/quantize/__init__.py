"""Quantization of a graph: finding its layers, rounding their weights, and writing the form that a backend fuses."""
