"""Random graphs through the steps that must keep a model's meaning, judged by ONNX Runtime with its optimizer off."""
