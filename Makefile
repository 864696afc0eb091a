PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt -e

.PHONY: run test lint bench gpu-check

run: .venv/core.stamp
	$(BIN)/python -m runner optimizer=sgd lr_policy=warmup_cosine $(ARGS)

test: .venv/test.stamp
	$(BIN)/python -m compileall -q runner tests/support
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench.stamp
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: .venv/test.stamp
	$(BIN)/python -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

# One stamp for each extra of pyproject.toml.
.venv/%.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@
