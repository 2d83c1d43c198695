PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --quiet --no-compile
SLOW := --numprocesses auto --maxprocesses 4 --dist loadgroup --durations 15

.PHONY: install demo lint test test-slow try-benchmarks

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "vega-nas needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --constraint constraints.txt --editable '.[dev,hub,onnx,optuna,s3,tensorboard,tfrecord]'
	touch $@

# What only the slow tests need. No current torchvision imports beside this torch, but timm runs with an old one.
.venv/engines: .venv/installed
	$(BIN)/python $(PIP) --constraint constraints.txt 'ray[tune]' requests
	$(BIN)/python $(PIP) --no-deps timm torchvision==0.16.2
	$(BIN)/python -c 'import horovod.torch' 2>/dev/null || $(BIN)/vega install-horovod --quick
	touch $@

# MindSpore needs NumPy 1, so it has an environment of its own.
.venv/mindspore/installed: .venv/installed
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --constraint constraints.txt --editable '.[mindspore]' hypothesis pytest pytest-xdist
	touch $@

# The S3 server. Without it, its tests are skipped.
.venv/seaweedfs/bin/weed: | .venv/installed
	if command -v micromamba >/dev/null; then micromamba create -q -y -p $(abspath .venv/seaweedfs) -c conda-forge seaweedfs; fi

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
test-slow: .venv/engines .venv/mindspore/installed .venv/seaweedfs/bin/weed
	PATH="$(abspath .venv/seaweedfs/bin):$$PATH" $(BIN)/pytest $(SLOW) -m 'slow and not mindspore and not lengthy'
	.venv/mindspore/bin/pytest $(SLOW) tests/test_mindspore_*.py -m mindspore

# The benchmarks that are too long for CI even in small. Run it after changing one.
try-benchmarks: .venv/engines
	$(BIN)/pytest -m lengthy
