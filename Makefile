PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin

.PHONY: demo test test-all test-torch lint install

demo: install  ## Train the small GPT; ARGS="..." adds overrides
	$(BIN)/python train.py strategy=sharded $(ARGS)

test: install  ## The tests, less the slow ones; ARGS="..." goes to pytest
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

test-all: install  ## With the slow ones: real launchers, installs and pretrained models
	$(BIN)/python -m pytest -rs $(ARGS)

test-torch:  ## `make test` on another torch, in an environment of its own: TORCH=2.11.0
	$(if $(TORCH),,$(error Name a version: make test-torch TORCH=2.11.0))
	mkdir -p .venv-torch-$(TORCH)
	echo "torch==$(TORCH)" > .venv-torch-$(TORCH)/constraints.txt
	$(MAKE) test VENV=.venv-torch-$(TORCH) CONSTRAINTS=.venv-torch-$(TORCH)/constraints.txt

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compares contents, not dates, so that naming another constraints file reinstalls too.
install: $(BIN)/pip
	@cat pyproject.toml $(CONSTRAINTS) | cmp -s - $(VENV)/installed-from || { \
	    $(BIN)/pip install --constraint $(CONSTRAINTS) --editable ".[dev]" && \
	    cat pyproject.toml $(CONSTRAINTS) > $(VENV)/installed-from; }

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
