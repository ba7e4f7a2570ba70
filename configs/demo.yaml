# Fold a tiny model, keep one of its outputs, save it, and check it against the original.
vars:
  out: ../out
models:
  original: models/demo.onnx
  folded:
    from: original
    steps:
      - FoldConstants
      - ModifyOutputs: {outputs: [hidden]}
      - SaveOnnx: {path: "${out}/demo.onnx"}
checks:
  - reference: original
    candidate: folded
