# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The tests of one file share servers and process groups, so each file runs in one worker.
WORKERS ?= auto
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --maxprocesses 8 --dist loadfile

.PHONY: demo check test test-gpu lint docs fuzz bench architectures clean

demo: .venv/demo-ready
	$(BIN)/python examples/demo.py

# Run this before each commit.
check: lint
	$(PYTEST) --fast

test: .venv/dev-ready
	$(PYTEST)

# Needs one CUDA device. The tests for two are skipped unless there are two.
test-gpu: .venv/dev-ready
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch sees no CUDA device")'
	$(BIN)/python -m pytest tests/runtime/test_gpu.py
	$(BIN)/python -m benchmarks.train gpu

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev-ready
	$(BIN)/python -m tests.test_cli_reference

fuzz: .venv/dev-ready
	$(INSTALL) atheris
	$(BIN)/python -m tests.fuzz

bench: .venv/dev-ready
	@status=0; for name in convert reshard deploy layouts trainers analysis scale storage service cluster save_load train; do \
		$(BIN)/python -m benchmarks.$$name || status=1; \
	done; exit $$status

# Observes the installed transformers on tiny models. Run it after upgrading transformers, and commit the result.
architectures: .venv/dev-ready
	$(BIN)/python -m tools.architectures

clean:
	rm -rf .venv build .mypy_cache .pytest_cache .ruff_cache .import_linter_cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[train]'
	touch $@

# The tests compare results with DeepSpeed's. It must be built against the torch that is already installed.
.venv/dev-ready: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]' setuptools wheel
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(INSTALL) --no-build-isolation deepspeed ninja
	touch $@
