PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin

.PHONY: setup demo test lint bench soak

PAGE := live/page

setup: .venv/.ready

# Installing builds the page too.
.venv/.ready: pyproject.toml constraints.txt $(PAGE)/package-lock.json $(wildcard $(PAGE)/src/*)
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 14) and sys.exit("ticklane needs Python 3.14. Name it with PYTHON=.")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable . --group dev
	touch $@

demo: setup
	$(BIN)/ticklane demo

test: setup
	$(BIN)/python -c 'from ticklane.warm import warm_up; warm_up()'
	$(BIN)/pytest --numprocesses=3 --dist=worksteal

$(PAGE)/node_modules/.ready: $(PAGE)/package-lock.json
	npm --prefix $(PAGE) ci
	touch $@

lint: setup $(PAGE)/node_modules/.ready
	npm --prefix $(PAGE) run --silent lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: setup
	$(BIN)/pytest bench --timeout=0 --benchmark-columns=median,iqr,rounds --benchmark-sort=name
	$(BIN)/python -m bench.compare
	$(BIN)/python -m bench.shapes
	$(BIN)/python -m bench.interfaces
	$(BIN)/python -m bench.growth
	$(BIN)/python -m bench.reads
	$(BIN)/python -m bench.files
	$(BIN)/python -m bench.feeds
	$(BIN)/python -m bench.page
	$(BIN)/python -m bench.access
	$(BIN)/python -m bench.scaling

soak: setup
	$(BIN)/python -m bench.soak
