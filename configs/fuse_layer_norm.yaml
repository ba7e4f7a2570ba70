# Fuse MiniLM's 13 spelt-out layer norms into LayerNormalization nodes, and check that the result is the same.
vars:
  source: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
  out: ../out
models:
  original: ${source}
  fused:
    from: original
    steps:
      - ConvertOpset: 17
      - Rewrite:
          rules:
            - name: layer norm
              expect: 13
              pattern: |
                mean = ReduceMean<axes=[-1]>(x)
                centred = Sub(x, mean)
                two = Constant<value_float=2.0>()
                squared = Pow(centred, two)
                variance = ReduceMean<axes=[-1]>(squared)
                padded = Add(variance, epsilon)
                deviation = Sqrt(padded)
                normal = Div(centred, deviation)
                scaled = Mul(normal, scale)
                y = Add(scaled, bias)
              replacement: |
                y = LayerNormalization<axis=-1, epsilon=@epsilon>(x, scale, bias)
      - SaveOnnx: {path: "${out}/minilm_fused.onnx"}
inputs:
  dims: {batch_size: [1, 4], sequence_length: [7, 128]}
checks:
  - reference: original
    candidate: fused
    tolerance: fp32
    mask: attention_mask
