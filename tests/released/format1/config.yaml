# Format 1 as it was released. This folder is never edited: a later format gets a folder of its own.
format: 1
vars: {keep: [hidden]}
matrix:
  variant: {folded: [FoldConstants], simple: [Simplify: {skip: [fuse_gemm]}], half: [ConvertToFp16]}
  exclude: [{variant: simple}]
models:
  original: model.onnx
  changed:
    from: original
    steps:
      - ${variant}
      - ModifyOutputs: {outputs: "${keep}"}
      - SaveOnnx: out/${variant.name}.onnx
inputs: {seed: 1, count: 2, dims: {batch: [1, 2]}, ranges: {input_ids: [0, 99]}}
runners:
  plain: {type: onnxruntime, optimization_level: none, threads: 1, providers: [cpu]}
checks:
  - reference: original@plain
    candidate: [changed]
    tolerance: {hidden: fp32}
    mask: attention_mask
    locate: true
  - golden: golden
    candidate: original
    inputs: {count: 2, shapes: {input_ids: [2, 5]}}
