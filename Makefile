PYTHON ?= python$(shell cat .python-version)
PYTHON310 ?= python3.10
BIN := .venv/bin
# Python compiles the few modules that are imported, and caches them for later processes.
PIP_INSTALL := pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# What a device needs no torch for.
DEVICE_TESTS := runtime/backends/test_contract \
	workflows/test_bench \
	runtime/test_high_bit_depth \
	workflows/test_check \
	data/readers/test_directory \
	runtime/test_fork \
	artifacts/test_stored_formats \
	artifacts/test_stored_format_3 \
	workflows/test_init \
	data/readers/test_manifest \
	runtime/test_pixels \
	workflows/test_predict \
	runtime/test_live \
	workflows/test_predict_video \
	data/test_split \
	runtime/test_streaming

.PHONY: demo test test-3.10 lint install native web

demo: install
	$(BIN)/dgdeploy demo

test: install
	$(BIN)/pytest -n 2 --dist loadfile

test-3.10: .venv310/installed
	.venv310/bin/pytest -m "not gpu" $(DEVICE_TESTS:%=tests/%.py)

# The oldest device that is supported: JetPack 6's Python, and the first ONNX Runtime of `cpu`.
.venv310/installed: pyproject.toml
	$(PYTHON310) -m venv .venv310
	.venv310/bin/$(PIP_INSTALL) --editable ".[cpu,heic,jetson,video]" pytest tensorrt-rtx \
		"onnxruntime==1.18.*"
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml .venv/made
	$(BIN)/$(PIP_INSTALL) --editable ".[train,cpu,openvino,heic,dev]"
	# A test needs only its configuration schema, and its own pins would downgrade ml_dtypes.
	$(BIN)/$(PIP_INSTALL) --no-deps tritonclient
	touch $@

# Without --clear, an environment that exists would keep its old interpreter.
.venv/made: .python-version
	$(PYTHON) -m venv --clear .venv
	touch $@

# The C++ example's headers and library, which no wheel holds.
native: .native

.native:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.native" --channel conda-forge \
		"onnxruntime-cpp=*=*cpu*" nlohmann_json

# The browser example's ONNX Runtime.
web:
	npm install --prefix examples/browser --no-audit --no-fund
