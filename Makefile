PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
MODELS ?= out/bench
PEERS := $(MODELS)/peers/bin

export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1
export NNCF_CI := 1

.PHONY: extras demo test test-all lint docs bench

demo: $(READY)
	$(BIN)/onnxchain run configs/demo.yaml

test: $(READY)
	$(BIN)/python -m pytest

# The same tests, with the extras for whose lack `make test` skips some.
test-all: extras
	$(MAKE) test

extras: $(READY)-all

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/make_steps.py

# About an hour. It downloads the other tools and the models, and needs 8 GB of disk.
bench: extras $(MODELS)/.ready
	$(BIN)/python benchmarks/peers.py --peers $(PEERS)/python $(MODELS)/corpus/*.onnx $(MODELS)/big/*.onnx
	$(BIN)/python benchmarks/overheads.py --peers $(PEERS)/python $(MODELS)/corpus/*.onnx
	$(BIN)/python benchmarks/inference.py $(MODELS)/corpus/*.onnx
	$(BIN)/python benchmarks/streaming.py
	$(BIN)/python benchmarks/verdicts.py $(MODELS)/corpus $(MODELS)/workloads

$(MODELS)/.ready:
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
	touch $@

$(READY)-all: $(READY)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable '.[dask,openvino,tensorrt-rtx,tf,torch]'
	touch $@
