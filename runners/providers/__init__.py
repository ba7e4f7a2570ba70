"""ONNX Runtime's execution providers. All modules but `targets` need only the standard library."""
