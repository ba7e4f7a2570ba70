"""Models as they are published: folders of ONNX files, and transformers' weights."""
