# Three real models (180 MB, with the extras `hub` and `openvino`), each in two variants, on two backends.
matrix:
  model:
    minilm:
      source: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
      inputs: &text {dims: {batch_size: [1, 4], sequence_length: [7, 128]}}
      mask: attention_mask
    minilm_q8:
      source: hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx
      inputs: *text
      mask: attention_mask
    piper:
      source: hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
      inputs: {files: feeds/piper.npz}  # its `scales` turn the noise off, so that two runs can agree
      mask: null
  variant:
    folded: [FoldConstants]
    upgraded: [ConvertOpset: 18, FoldConstants]
  runner: [onnxruntime, openvino]
models:
  original: ${model.source}
  changed:
    from: original
    steps: ${variant}
runners:
  plain: {type: onnxruntime, optimization_level: none}
checks:
  - reference: original@plain
    candidate: changed@${runner}
    inputs: ${model.inputs}
    mask: ${model.mask}
