PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1

.PHONY: extras demo test test-all lint docs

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

$(READY): setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev,hub]'
	touch $@

$(READY)-all: $(READY)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable '.[dask,openvino,tensorrt-rtx,tf,torch]'
	touch $@
