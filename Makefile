PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench soak

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable . --group dev
	touch $@

demo: setup
	$(BIN)/ticklane demo

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: setup
	$(BIN)/pytest bench --timeout=0 --benchmark-columns=median,iqr,rounds --benchmark-sort=name
	$(BIN)/python -m bench.compare
	$(BIN)/python -m bench.reads
	$(BIN)/python -m bench.files
	$(BIN)/python -m bench.feeds

soak: setup
	$(BIN)/python -m bench.soak
