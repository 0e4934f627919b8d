PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SPU_VENV ?= build/spu

.PHONY: demo test test-exhaustive test-install test-containers test-manifests lint protos docs bench

demo: $(VENV)/installed
	$(BIN)/moose demo

test: $(VENV)/installed-dev
	$(BIN)/python -c "from moose_runtime import kernels; kernels.load()"
	$(BIN)/pytest -q -n auto --maxprocesses 4

test-exhaustive: $(VENV)/installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m exhaustive

# These two build the package: into new virtual environments, and into an image.
test-install: $(VENV)/installed-dev
	$(BIN)/pytest -q -m install tests/deploy

test-containers: $(VENV)/installed-dev
	$(BIN)/pytest -q -m containers tests/deploy

test-manifests: $(VENV)/installed-dev
	$(BIN)/pytest -q -m manifests tests/deploy

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: $(VENV)/installed-dev
	$(BIN)/python scripts/generate_protos.py

docs: $(VENV)/installed
	$(BIN)/python scripts/generate_docs.py

# PEER is the path of spu_peer.py; without it, only moose-py is timed.
bench: $(VENV)/installed-dev $(if $(PEER),$(SPU_VENV)/installed)
	$(BIN)/pip install -q -c constraints.txt -e '.[bench]'
	$(BIN)/python benchmarks/against_spu.py --plot docs/images/speed.png $(if $(PEER),--peer $(PEER) --peer-python $(SPU_VENV)/bin/python)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11+ is needed; set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/installed

$(SPU_VENV)/installed:
	$(PYTHON) -m venv $(SPU_VENV)
	$(SPU_VENV)/bin/pip install -q spu==0.9.5
	touch $@
