from onnxchain.pipeline.cli import main

main()
