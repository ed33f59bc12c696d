PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint clean

demo: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/demo/run.sh

test: lint
	$(BIN)/python -m compileall -q proto agent controller
	PATH="$(CURDIR)/$(BIN):$$PATH" sh scripts/with-test-tools.sh pytest -n 3 --dist worksteal $(TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

.PHONY: test-browser test-vm
test-browser: .venv/installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" TEST_PROGRAMS=chromium:chromium sh scripts/with-test-tools.sh pytest $(or $(TESTS),tests/browser)

test-vm: .venv/installed-dev
	$(BIN)/pytest -v --timeout 3600 tests/vm $(TESTS)

.PHONY: test-check
TORCH_PYTHON ?= $(CURDIR)/.tools/torch/bin/python
test-check: .venv/installed-dev $(TORCH_PYTHON)
	PATH="$(CURDIR)/$(BIN):$$PATH" TEST_TORCH_PYTHON="$(TORCH_PYTHON)" sh scripts/with-test-tools.sh pytest $(or $(TESTS),tests/check/with_pytorch)

$(CURDIR)/.tools/torch/bin/python:
	$(PYTHON) -m venv .tools/torch
	.tools/torch/bin/pip install --quiet torch || { rm -rf .tools/torch; exit 1; }

.PHONY: test-slurm
test-slurm: .venv/installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" TEST_PROGRAMS=ip:iproute2 sh scripts/with-test-tools.sh pytest -rs $(or $(TESTS),tests/slurm)

clean:
	rm -rf .venv .tools

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "benchfleet needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed

PACK_PYTHON ?= 3.12

.PHONY: test-gpu pack-gpu-test

test-gpu:
	@PYTHON="$(PYTHON)" sh scripts/test-gpu.sh $(CHECKS)

pack-gpu-test: .venv/installed
	$(BIN)/python scripts/pack_gpu_test.py --python=$(PACK_PYTHON)
