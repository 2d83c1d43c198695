PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test test-slow

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "vega-nas needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,hub,optuna,s3,tfrecord]'
	touch $@

# What only the slow tests need. No current torchvision imports beside this torch, but timm runs with an old one.
.venv/engines: .venv/installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt 'ray[tune]' requests
	$(BIN)/python -m pip install --quiet --no-deps timm torchvision==0.16.2
	$(BIN)/python -c 'import horovod.torch' 2>/dev/null || $(BIN)/vega install-horovod --quick
	touch $@

demo: install
	$(BIN)/vega-run examples/quickstart.yml

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 -m 'not slow'

# The long tests, and those that need system packages; see .ci/run.
test-slow: .venv/engines
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m slow
