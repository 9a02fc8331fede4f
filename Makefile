PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal
ACTIONLINT := $(or $(shell command -v actionlint),.venv/actionlint/bin/actionlint)

.PHONY: demo test test-quick test-pretrained check lint record-gpu

# The model has a fault, so the command's own status is 1.
demo: .venv/core
	$(BIN)/numerics diagnose examples/models.py:outlier --backend cpu --dtype float16; test $$? -eq 1

# Where Python is told to write no bytecode, each of the tests' many processes would compile the package again.
# `honest` is a backend that returns its graph unchanged.
test: .venv/all
	$(BIN)/python -m compileall -q numerics suites benchmarks
	$(PYTEST) tests -m "not pretrained" --durations 20
	$(PYTEST) suites -m "not pretrained" --numerics-backends cpu,tests/doubles.py:honest
	$(PYTEST) suites -m numerics_sample --numerics-backends inductor,onnxruntime,openvino,mlir

# No compiler and no subprocess.
test-quick: .venv/all
	$(PYTEST) --quick -m "not pretrained" tests/test_layout.py $(addprefix tests/,_support policy model reference comparison reporting)

test-pretrained: .venv/all
	$(PYTEST) -m pretrained

check: .venv/all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint: .venv/all $(ACTIONLINT)
	$(BIN)/numerics policy check policies/*.toml
	$(BIN)/numerics lint $(addprefix examples/models.py:,encoder outlier large_mean) examples/gaps.py:stages
	$(ACTIONLINT) examples/github-workflow.yml

.venv/actionlint/bin/actionlint: | .venv/core
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/actionlint" --channel conda-forge actionlint

# It installs nothing, since a GPU machine often has no network. A PYTHON that is given wins over .venv's.
record-gpu:
	$(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON)) scripts/record_gpu.py $(ARGS)

.venv/core: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --requirement constraints.txt
	$(PIP) --editable .
	touch $@

.venv/all: .venv/core
	$(PIP) --editable '.[cpu-backends,hf,dev]'
	touch $@
