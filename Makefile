PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test check

demo: .venv/core
	$(BIN)/numerics compare examples/models.py:encoder --backend cpu --dtype float16 --per-op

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
