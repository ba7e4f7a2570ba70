# MiniLM (90 MB, with the extras `hub` and `openvino`) on every CPU backend, against ONNX Runtime without its optimizer.
vars:
  source: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
models:
  original: ${source}
inputs:
  dims: {batch_size: [1, 2], sequence_length: 16}
runners:
  plain: {type: onnxruntime, optimization_level: none}
  optimized: {type: onnxruntime}
  openvino: {timeout: 300}
checks:
  - reference: original@plain
    candidate: [original@optimized, original@openvino, original@reference]
    mask: attention_mask
