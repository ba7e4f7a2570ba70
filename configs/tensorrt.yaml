# MiniLM on TensorRT (with the extras `hub` and `tensorrt` or `tensorrt-rtx`), against ONNX Runtime on the CPU.
# The comparison needs an NVIDIA GPU. With TensorRT-RTX, the first check does not.
vars:
  source: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
models:
  original: ${source}
  folded:
    from: original
    steps: [FoldConstants]
inputs:
  dims: {batch_size: [1, 4], sequence_length: [7, 128]}
runners:
  plain: {type: onnxruntime, optimization_level: none}
checks:
  - builds: folded@tensorrt
  - reference: original@plain
    candidate: folded@tensorrt
    mask: attention_mask
