PYTHON ?= python3
VENV := .venv
CONSTRAINTS := constraints.txt
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal
ACTIONLINT := $(or $(shell command -v actionlint),.venv/actionlint/bin/actionlint)

.PHONY: demo test test-quick test-pretrained test-torch check lint record-gpu

# The model has a fault, so the command's own status is 1.
demo: $(VENV)/core
	$(BIN)/numerics diagnose examples/models.py:outlier --backend cpu --dtype float16; test $$? -eq 1

# Where Python is told to write no bytecode, each of the tests' many processes would compile the package again.
# `honest` is a backend that returns its graph unchanged.
test: $(VENV)/all
	$(BIN)/python -m compileall -q numerics suites benchmarks
	$(PYTEST) tests -m "not pretrained" --durations 20
	$(PYTEST) suites -m "not pretrained" --numerics-backends cpu
	$(PYTEST) suites -m numerics_sample --numerics-backends inductor,onnxruntime,openvino,mlir,tests/doubles.py:honest

# No compiler and no subprocess.
test-quick: $(VENV)/all
	$(PYTEST) --quick -m "not pretrained" tests/test_layout.py $(addprefix tests/,_support policy model reference comparison reporting)

test-pretrained: $(VENV)/all
	$(PYTEST) -m pretrained

# The oldest and the newest torch that the README names, each in its own environment of several gigabytes.
TIER := test
test-torch: test-torch-2.11.0 test-torch-2.14.1
test-torch-%:
	mkdir -p .venv/torch-$*
	test -f .venv/torch-$*/constraints.txt || echo torch==$* > .venv/torch-$*/constraints.txt
	$(MAKE) $(TIER) VENV=.venv/torch-$* CONSTRAINTS=.venv/torch-$*/constraints.txt

check: $(VENV)/all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint: $(VENV)/all $(ACTIONLINT)
	$(BIN)/numerics policy check policies/*.toml
	$(BIN)/numerics lint $(addprefix examples/models.py:,encoder outlier large_mean) examples/gaps.py:stages
	$(ACTIONLINT) examples/github-workflow.yml

.venv/actionlint/bin/actionlint: | $(VENV)/core
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/actionlint" --channel conda-forge actionlint

# It installs nothing, since a GPU machine often has no network. A PYTHON that is given wins over .venv's.
record-gpu:
	$(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON)) scripts/record_gpu.py $(ARGS)

$(VENV)/core: pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --requirement $(CONSTRAINTS)
	$(PIP) --editable .
	touch $@

$(VENV)/all: $(VENV)/core
	$(PIP) --editable '.[cpu-backends,hf,dev]'
	touch $@
