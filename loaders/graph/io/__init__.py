"""Reading and writing models without loading their weights, and conversion to and from onnx-graphsurgeon."""
