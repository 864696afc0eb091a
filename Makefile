PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt -e

PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal
# A device is registered for a whole process, so tests/device has a run of its own. Both run, and either can fail.
# pytest exits with 5 when ARGS leave it no test.
part = $(PYTEST) -m "$(1)" $(2) $(ARGS) $(if $(ARGS),|| [ $$? = 5 ]) || failed=1
suite = failed=0; $(call part,$(1),--ignore=tests/device); $(call part,$(1),--device=stand-in tests/device); exit $$failed

.PHONY: run test test-quick test-slow test-oldest lint docs reference bench gpu-check

run: .venv/core.stamp
	$(BIN)/python -m runner optimizer=sgd lr_policy=warmup_cosine $(ARGS)

test: .venv/test.stamp
	$(BIN)/python -m compileall -q runner tests/support
	$(call suite,not slow)

# These need a compiler, a browser, a tracker's server or another interpreter, or they train for long.
NOT_QUICK := device test_docs.py test_examples.py test_benchmarks.py test_suite.py test_layout.py cli/test_end_to_end.py \
	engine/test_compiled.py report/test_page.py stats/test_logging.py stats/test_notebook.py loader/test_macos.py

test-quick: .venv/test.stamp
	$(PYTEST) -m "not slow" --quick $(addprefix --ignore=tests/,$(NOT_QUICK)) $(ARGS)

test-slow: .venv/test.stamp
	$(call suite,slow)

test-oldest:
	bash .ci/oldest

lint: .venv/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/docs.stamp
	$(BIN)/zensical build --strict --clean

reference: .venv/test.stamp
	$(BIN)/python -m tests.manual.write_reference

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
