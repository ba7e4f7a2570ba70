PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
MODELS ?= out/bench
WINDOWS ?= out/windows
RUNTIMES ?= out/runtimes
PEERS := $(MODELS)/peers/bin

export ORT_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1
export NNCF_CI := 1

GPU_TARGETS ?= cuda tensorrt
OLDEST := onnxruntime==1.23.*
QUICK_TESTS := tests/runners/test_targets.py tests/runners/test_onnxrt.py tests/loaders/test_fuse.py tests/loaders/test_fold_constants.py \
	tests/comparators/test_compare.py tests/comparators/test_decoders.py tests/comparators/tuning/test_quantizers.py
BENCHMARKS := $(addprefix bench-,peers overheads inference quantization optimizing generation fusion streaming verdicts debugging locating matching suites)

.PHONY: extras demo test test-all test-windows test-webgpu test-web test-pretrained test-oldest test-gpu runtimes lint docs bench $(BENCHMARKS)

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

# A real GPU provider on Mesa's software Vulkan driver. It needs micromamba, and the system's libvulkan1.
test-webgpu: export VK_ICD_FILENAMES = $(abspath $(RUNTIMES))/mesa/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json
test-webgpu: export ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER = 1
test-webgpu: $(READY) $(RUNTIMES)/mesa/.ready
	$(BIN)/python -m pip install --quiet --editable '.[webgpu]'
	$(BIN)/python -m pytest -m webgpu tests/runners/test_webgpu.py
	$(BIN)/python tests/target_suite.py webgpu

test-web: $(READY) $(RUNTIMES)/web/.ready
	NODE_PATH="$(abspath $(RUNTIMES))/web/node_modules" $(BIN)/python -m pytest -m web tests/runners/test_web.py

# Exports by name, and the folders in their consumers: genai, and transformers.js in Node.
test-pretrained: extras $(RUNTIMES)/web/.ready
	NODE_PATH="$(abspath $(RUNTIMES))/web/node_modules" $(BIN)/python -m pytest -m pretrained tests/loaders/test_pretrained.py

# Results on the oldest supported ONNX Runtime and, with qemu-user, on a CPU without VNNI. Then onnxchain itself on the former.
test-oldest: $(READY) $(RUNTIMES)/oldest/.ready
	OLDEST_PYTHON="$(abspath $(RUNTIMES))/oldest" $(BIN)/python -m pytest -n 2 -m oldest tests/runners/test_other_cpus.py
	PYTHONPATH="$(abspath $(RUNTIMES))/oldest/alone" $(BIN)/python -m pytest -n 2 --dist loadfile $(QUICK_TESTS)

# On an NVIDIA GPU, after installing onnxruntime-gpu[cuda,cudnn] and the extra tensorrt into .venv. REAL=1 downloads models.
test-gpu: $(READY) $(if $(REAL),$(MODELS)/.ready)
	$(BIN)/python -m pytest -m gpu tests/runners; status=$$?; \
	$(BIN)/python tests/target_suite.py $(GPU_TARGETS) $(if $(REAL),--workloads $(MODELS)/workloads) && exit $$status

runtimes: $(addprefix $(RUNTIMES)/,mesa/.ready web/.ready oldest/.ready)

$(RUNTIMES)/mesa/.ready:
	micromamba create --quiet --yes --prefix "$(abspath $(@D))" --channel conda-forge mesa-lavapipe
	touch $@

$(RUNTIMES)/web/.ready:
	npm install --silent --ignore-scripts --prefix $(@D) onnxruntime-web @huggingface/transformers
	touch $@

$(RUNTIMES)/oldest/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet '$(OLDEST)'
	$(@D)/bin/python -m pip install --quiet --no-deps --target $(@D)/alone '$(OLDEST)'
	touch $@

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
bench-optimizing: ARGUMENTS = $(PEERS)/python $(addprefix $(MODELS)/,workloads/minilm workloads/resnet50 wheels/yolo wheels/ocr_det wheels/ocr_rec)
bench-generation: ARGUMENTS = $(MODELS)/workloads/smollm2
bench-fusion: ARGUMENTS = $(PEERS)/python $(MODELS)/corpus/minilm.onnx $(MODELS)/corpus/distilgpt2.onnx $(MODELS)/workloads/smollm2/model.onnx
bench-verdicts: ARGUMENTS = $(MODELS)/corpus $(MODELS)/workloads $(MODELS)/wheels
bench-debugging: ARGUMENTS = $(MODELS)/corpus --big $(MODELS)/big/one_file_1gb.onnx
bench-locating: ARGUMENTS = $(MODELS)/workloads --faults 3
bench-suites: ARGUMENTS = --corpus

$(MODELS)/.ready: | extras
	$(PYTHON) -m venv $(MODELS)/peers
	$(PEERS)/python -m pip install --quiet torch==2.13.0
	$(PEERS)/python -m pip install --quiet 'ml_dtypes!=0.7.0' nncf olive-ai 'opentelemetry-sdk==1.39.*' onnx-graphsurgeon onnxruntime onnxscript onnxsim onnxslim polygraphy requests scikit-image scikit-learn transformers
	$(PEERS)/python benchmarks/corpus.py $(MODELS)/corpus
	$(PEERS)/python benchmarks/workloads.py $(MODELS)/workloads
	$(PEERS)/python benchmarks/wheel_models.py $(MODELS)/wheels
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
	$(BIN)/python -m pip install --quiet --editable '.[audio,dask,genai,openvino,tensorrt-rtx,tf,torch,transformers]'
	touch $@
