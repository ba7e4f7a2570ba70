"""onnxruntime-web, run in Node."""
