PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
MODELS ?= out/bench
WINDOWS ?= out/windows
PEERS := $(MODELS)/peers/bin

export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1
export NNCF_CI := 1

BENCHMARKS := $(addprefix bench-,peers overheads inference quantization fusion streaming verdicts debugging locating matching suites)

.PHONY: extras demo test test-all test-windows lint docs bench $(BENCHMARKS)

demo: $(READY)
	$(BIN)/onnxchain run configs/demo.yaml

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# The same tests, with the extras for whose lack `make test` skips some.
test-all: extras
	$(MAKE) test

extras: $(READY)-all

# Windows' own Python and ONNX Runtime, under Wine. .ci/windows.sh says what that needs.
test-windows: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" .ci/windows.sh setup $(WINDOWS) '.[dask,hub,images,text]' build jsonschema polygraphy==0.53.6 pytest pytest-timeout setuptools
	.ci/windows.sh python $(WINDOWS) -m pytest --timeout 300 $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/make_steps.py
	$(BIN)/python docs/make_reference.py

# About two hours. It downloads the other tools and the models, and needs 12 GB of disk. A missed target fails it, at the end.
bench:
	$(MAKE) --keep-going $(BENCHMARKS)

$(BENCHMARKS): bench-%: extras $(MODELS)/.ready
	$(BIN)/python -m compileall -q onnxchain loaders runners comparators pipeline
	$(BIN)/python benchmarks/$*.py $(ARGUMENTS)

BIG := $(MODELS)/big/external_2.5gb.onnx
bench-peers: ARGUMENTS = --peers $(PEERS)/python $(MODELS)/corpus/*.onnx $(MODELS)/big/*.onnx
bench-overheads: ARGUMENTS = --peers $(PEERS)/python $(MODELS)/corpus/*.onnx
bench-inference: ARGUMENTS = $(MODELS)/corpus/*.onnx
bench-quantization: ARGUMENTS = $(PEERS)/python $(MODELS)/workloads --big $(BIG)
bench-fusion: ARGUMENTS = $(PEERS)/python $(MODELS)/corpus/minilm.onnx $(MODELS)/corpus/distilgpt2.onnx $(MODELS)/workloads/smollm2/model.onnx
bench-verdicts: ARGUMENTS = $(MODELS)/corpus $(MODELS)/workloads
bench-debugging: ARGUMENTS = $(MODELS)/corpus --big $(MODELS)/big/one_file_1gb.onnx
bench-locating: ARGUMENTS = $(MODELS)/workloads --faults 3
bench-suites: ARGUMENTS = --corpus

$(MODELS)/.ready: | extras
	$(BIN)/python -m pip install --quiet transformers
	$(PYTHON) -m venv $(MODELS)/peers
	$(PEERS)/python -m pip install --quiet torch==2.13.0
	$(PEERS)/python -m pip install --quiet 'ml_dtypes!=0.7.0' nncf onnx-graphsurgeon onnxruntime onnxscript onnxsim onnxslim polygraphy scikit-image scikit-learn transformers
	$(PEERS)/python benchmarks/corpus.py $(MODELS)/corpus
	$(PEERS)/python benchmarks/workloads.py $(MODELS)/workloads
	$(PEERS)/python benchmarks/make_big.py $(MODELS)/big/one_file_1gb.onnx --layers 20
	$(PEERS)/python benchmarks/make_big.py $(MODELS)/big/external_2.5gb.onnx --layers 50 --external
	touch $@

$(READY): setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev,hub,images,text]'
	$(BIN)/python -m compileall -q onnxchain loaders runners comparators pipeline
	touch $@

$(READY)-all: $(READY)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable '.[dask,openvino,tensorrt-rtx,tf,torch]'
	touch $@
