PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test check

# The model has a fault, so the command's own status is 1.
demo: .venv/core
	$(BIN)/numerics diagnose examples/models.py:outlier --backend cpu --dtype float16; test $$? -eq 1

test: .venv/all
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto

check: .venv/all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/core: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --requirement constraints.txt
	$(PIP) --editable .
	touch $@

.venv/all: .venv/core
	$(PIP) --editable '.[cpu-backends,hf,dev]'
	touch $@
