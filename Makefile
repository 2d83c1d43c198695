PYTHON ?= python3
BIN := .venv/bin
EXTRAS := onnx,optuna,s3,tensorboard,tfrecord
QUICK := --numprocesses auto --maxprocesses 8 --dist worksteal -m 'not slow'
SLOW := --numprocesses auto --maxprocesses 4 --dist loadgroup --durations 15

# pip fills .venv, as it does for users. uv fills the other environments, since it unpacks each wheel once for all.
UV := .venv/uv/bin/uv
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif

# Nothing is compiled when it is installed. Without byte code, every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-all demo lint test test-quick test-lowest test-slow test-lengthy test-gpu

install: .venv/installed

# All that the tests need. Its parts can be made side by side, with --jobs.
install-all: .venv/engines .venv/lowest/installed .venv/mindspore/installed .venv/seaweedfs/bin/weed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "vega-nas needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,$(EXTRAS)]'
	touch $@

$(UV):
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/python -m pip install --quiet 'uv>=0.10'

# What only the slow tests need. No current torchvision imports beside this torch, but timm runs with an old one.
.venv/engines: .venv/installed | $(UV)
	$(UV) pip install --quiet --python .venv --constraint constraints.txt --requirement pyproject.toml --extra ray 'ray[tune]' requests
	$(UV) pip install --quiet --python .venv --no-deps timm torchvision==0.16.2
	$(BIN)/python -c 'import horovod.torch; horovod.KEEPS_TO_ITS_INTERFACE' 2>/dev/null || $(BIN)/vega install-horovod --quick
	touch $@

# MindSpore needs NumPy 1, so it has an environment of its own.
.venv/mindspore/dependencies: pyproject.toml constraints.txt | $(UV)
	test -x $(@D)/bin/python || $(UV) venv --quiet --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D) --constraint constraints.txt --requirement pyproject.toml --extra mindspore \
		hypothesis pytest pytest-xdist
	touch $@

# The oldest Python and the oldest release of each dependency that pyproject.toml accepts.
.venv/lowest/dependencies: pyproject.toml .ci/lowest.py .ci/unused-on-cpu.txt | $(UV)
	test -x $(@D)/bin/python || $(UV) venv --quiet --python $$($(PYTHON) .ci/lowest.py --python) $(@D)
	$(PYTHON) .ci/lowest.py --extras $(EXTRAS),testing > $(@D)/requirements.txt
	$(UV) pip install --quiet --python $(@D) --requirement $(@D)/requirements.txt --excludes .ci/unused-on-cpu.txt \
		hypothesis pytest-xdist tfrecord xlsxwriter
	touch $@

# The package itself goes in last, since its builds share the folder vega_nas.egg-info and so cannot run beside pip's.
.venv/%/installed: .venv/%/dependencies | .venv/installed
	$(UV) pip install --quiet --python $(@D) --no-deps --editable .
	touch $@

# The S3 server. Without it, its tests are skipped.
.venv/seaweedfs/bin/weed:
	if command -v micromamba >/dev/null; then micromamba create -q -y -p $(abspath .venv/seaweedfs) -c conda-forge seaweedfs; fi

demo: install
	$(BIN)/vega-run examples/quickstart.yml

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint test-quick

test-quick: install
	$(BIN)/pytest $(QUICK)

# These test our own handling of processes, time, searches and task folders, or the source, on which no dependency's version bears.
NO_DEPENDENCY := ascend budget execution testing pipeline/test_failures.py pipeline/test_resume.py trainer/test_scripts.py \
	test_source.py search/test_plugin_algorithms.py search/test_algorithms.py search/test_schedulers.py steps/test_quota.py \
	report/test_gain.py presets/test_fit.py nas/test_subnetworks.py

# The oldest torch has no Muon of its own to compare ours with.
test-lowest: .venv/lowest/installed
	.venv/lowest/bin/pytest $(QUICK) $(NO_DEPENDENCY:%=--ignore tests/%) \
		--deselect tests/trainer/test_muon.py::test_kernels_move_as_under_torchs_muon

# The long tests, and those that need system packages; see .ci/run. CI has no time for the lengthy ones.
test-slow: TIER := not lengthy
test-lengthy: TIER := lengthy
test-slow test-lengthy: .venv/engines .venv/mindspore/installed .venv/seaweedfs/bin/weed
	PATH="$(abspath .venv/seaweedfs/bin):$$PATH" UV=$(abspath $(UV)) $(BIN)/pytest $(SLOW) -m 'slow and $(TIER) and not mindspore and not gpu'
	.venv/mindspore/bin/pytest $(SLOW) tests/*/test_mindspore_*.py -m 'mindspore and $(TIER)'

# On a machine with CUDA. It installs and downloads nothing, so PYTHON must have the dependencies and pytest already.
test-gpu:
	$(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "this torch finds no GPU")'
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON) -m pytest tests/trainer/test_gpu.py tests/trainer/test_cuda_graphs.py -m gpu
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON) benchmarks/throughput.py --device cuda --noise --compile --steps 100 --rounds 1
