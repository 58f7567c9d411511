PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Two test processes with one thread each are faster than one with two.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile
INSTALLED := .venv/.installed
LABEL_INSTALLED := .venv/.label-installed

.PHONY: install install-label demo test test-slow lint bundles bench

install: $(INSTALLED)

$(INSTALLED): setup.cfg pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet torch==2.15.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

install-label: $(LABEL_INSTALLED)

# Some of MONAI Label's own dependencies need NumPy 1, so ours replace them.
$(LABEL_INSTALLED): requirements-label.txt | $(INSTALLED)
	$(BIN)/pip install --quiet --no-warn-conflicts --requirement requirements-label.txt
	$(BIN)/pip install --quiet --no-deps monailabel==0.8.5
	touch $@

demo: $(INSTALLED)
	$(BIN)/clms demo

test: $(INSTALLED)
	$(PYTEST) -m 'not slow'

test-slow: $(INSTALLED) $(LABEL_INSTALLED)
	$(PYTEST) -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bundles: $(INSTALLED)
	$(BIN)/python -m bundles.template

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed
