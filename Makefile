PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo

test: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

demo: .venv/has-package
	$(BIN)/python examples/demo.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

# No version of torch is pinned here, so pip takes its default build, which on Linux brings CUDA and NVRTC.
.venv/has-package: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/has-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/has-package
