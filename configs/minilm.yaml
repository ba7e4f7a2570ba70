# Fetch MiniLM (90 MB, with the extra `hub`), fold it, and check it on several batch and sequence sizes.
vars:
  source: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
  out: ../out
models:
  original: ${source}
  folded:
    from: original
    steps:
      - FoldConstants
      - ModifyOutputs: {outputs: [last_hidden_state]}
      - SaveOnnx: {path: "${out}/minilm.onnx"}
inputs:
  dims: {batch_size: [1, 4], sequence_length: [7, 128]}
checks:
  - reference: original
    candidate: folded
    tolerance: fp32
    mask: attention_mask
