# Each target makes the virtual environment that it needs. Pass flags as ARGS="...".
PYTHON ?= python3
VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
VENV ?= .venv-$(VERSION)
BIN := $(VENV)/bin
UV ?= uv
# Packages are installed without bytecode, which is written as they are first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-all test-reference test-install tpu-compiler lint docs pins

train: $(VENV)/base.installed
	$(BIN)/python train.py --config=configs/gpt_collage.py $(ARGS)

PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

test: $(VENV)/dev.installed
	$(PYTEST) -m 'not slow and not download' $(ARGS)

test-all: $(VENV)/dev.installed
	$(PYTEST) $(ARGS)

# Against transformers and PEFT, on tiny random models. PyTorch is too large for the other targets to install.
test-reference: $(VENV)/dev.installed
	$(BIN)/python -m pip install --quiet --constraint requirements/dev.txt torch==2.13.0 'transformers>=5,<6' peft
	$(BIN)/python -m pytest tests/zoo/pretrained/test_transformers*.py -m 'not download' $(ARGS)

# As a user installs it: without the pins, so pip takes the newest versions that pyproject.toml allows.
test-install:
	$(PYTHON) -m venv --clear .venv-install
	rm -rf build
	.venv-install/bin/python -m pip install --quiet --no-compile .
	cd .venv-install && bin/python -m zoo train --config=gpt_collage --config.steps=2 --config.optimizer.warmup_steps=0

# The tests that compile for a TPU skip without this. Not every platform or package index has it.
tpu-compiler: $(VENV)/dev.installed
	$(BIN)/python -m pip install --quiet --constraint requirements/dev.txt 'jax[tpu]'

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/dev.installed
	$(BIN)/mkdocs build --strict $(ARGS)

# Needs uv. One list serves every platform and Python version.
pins:
	$(UV) pip compile $(PIN_FLAGS) pyproject.toml -o requirements/base.txt
	$(UV) pip compile $(PIN_FLAGS) pyproject.toml --extra dev -c requirements/base.txt -o requirements/dev.txt

PIN_FLAGS := --quiet --universal --python-version 3.11 --no-header --no-annotate

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: requirements/%.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --requirement $<
	@touch $@
