# Replace the demo model's masked softmax by one node for a TensorRT plugin, which takes over its attributes.
# There is no check, because only a backend that has the plugin can run the result.
vars:
  out: ../out
models:
  with_plugin:
    from: models/demo.onnx
    steps:
      - Rewrite:
          rules:
            - name: masked softmax
              expect: 1
              pattern: |
                masked = Where(keep, scores, filler)
                attention = Softmax<axis=@axis>(masked)
              # @axis is the attribute that the pattern captured; @filler is the value of a constant input.
              replacement: |
                attention = example.plugins.MaskedSoftmax<axis=@axis, filler=@filler, plugin_version="1">(scores, keep)
      - SaveOnnx: {path: "${out}/demo_plugin.onnx"}
