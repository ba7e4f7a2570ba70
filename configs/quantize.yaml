# Quantize MiniLM to a stated accuracy, and check the result on other sentences. It needs the extras `hub` and `text`.
vars:
  hub: hf://Xenova/all-MiniLM-L6-v2
  out: ../out
models:
  original: ${hub}/onnx/model.onnx
  int8:
    from: original
    steps:
      - Simplify
      - AutoQuantize:
          inputs: {text: {file: feeds/tuning.txt, tokenizer: "${hub}/tokenizer.json"}}
          tolerance: {mean_cosine: 0.997}
      - SaveOnnx: {path: "${out}/minilm_int8.onnx"}
checks:
  - reference: original
    candidate: int8
    inputs: {text: {file: feeds/checking.txt, tokenizer: "${hub}/tokenizer.json"}}
    tolerance: {mean_cosine: 0.997}
