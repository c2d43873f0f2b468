# Each target makes the virtual environment that it needs. Pass flags as ARGS="...".
PYTHON ?= python3
VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
VENV ?= .venv-$(VERSION)
BIN := $(VENV)/bin
UV ?= uv
WORKERS ?= auto
# Packages are installed without bytecode, which is written as they are first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-all test-reference test-install tpu-compiler cuda-compiler lint docs pins
.PHONY: test-llama test-tunix ci-oldest ci-newest

train: $(VENV)/base.installed
	$(BIN)/python train.py --config=configs/gpt_collage.py $(ARGS)

# All that CI runs, both in .ci/run and on GitHub. Python 3.11 gets the oldest JAX, and 3.12 the newest.
# The quick tests run on both. Every other test runs once.
ci-oldest: test test-reference test-llama
ci-newest: lint docs test-install cuda-compiler test-all test-tunix
# Those lists must run in their order, even under -j.
.NOTPARALLEL:

PYTEST := $(BIN)/python -m pytest --numprocesses=$(WORKERS) --maxprocesses=4 --dist=worksteal

test: $(VENV)/dev.installed
	$(PYTEST) -m 'not slow and not download' $(ARGS)

test-all: $(VENV)/dev.installed
	$(PYTEST) $(ARGS)

# These tests compare with transformers and PEFT, on tiny random models and on published ones.
# The other targets skip them, since PyTorch is large. TRL has chat templates and a DPO trainer.
# It comes without its own pins, which would replace ours.
test-reference: $(VENV)/dev.installed
	$(BIN)/python -m pip install --quiet --constraint requirements/dev.txt torch==2.13.0 'transformers>=5,<6' peft \
		compressed-tensors
	$(BIN)/python -m pip install --quiet --no-deps 'trl>=1.21' datasets pandas dill multiprocess xxhash
	$(BIN)/python -m pytest tests/zoo/pretrained/test_transformers*.py $(ARGS)

# These tests run GGUF exports in llama.cpp, which takes about 1 GB and needs micromamba.
# They compare its token ids with those of transformers.
LLAMA := .venv-llama
test-llama: $(VENV)/dev.installed $(LLAMA)/installed
	$(BIN)/python -m pip install --quiet --constraint requirements/dev.txt 'transformers>=5,<6'
	LLAMA_BIN=$(LLAMA)/bin $(BIN)/python -m pytest tests/zoo/pretrained/gguf/test_llama_cpp*.py $(ARGS)

$(LLAMA)/installed:
	rm -rf $(LLAMA)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(LLAMA)" --override-channels \
		--channel conda-forge 'llama.cpp=*=cpu*'
	@touch $@

# Tunix needs Python 3.12. It gets a folder of its own, which only these tests import from.
test-tunix: $(VENV)/dev.installed $(VENV)/tunix
	PYTHONPATH=$(VENV)/tunix HF_HUB_OFFLINE=1 WANDB_MODE=disabled $(BIN)/python -m pytest \
		--disable-warnings tests/test_tunix.py $(ARGS)

$(VENV)/tunix: requirements/tunix.txt | $(BIN)/pip
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $@ --requirement $<

# This follows the README as a user would, from a wheel and in another folder. It uses no pins, so
# pip takes the newest versions that are allowed. A tiny model stands in for the published one.
USER_PIP := .venv-install/bin/python -m pip --quiet
AS_USER := cd .venv-install && bin/python
test-install:
	$(PYTHON) -m venv --clear .venv-install
	rm -rf build
	$(USER_PIP) wheel --no-deps --wheel-dir .venv-install .
	$(USER_PIP) install --no-compile 'jax<0.12.2' flax optax
	$(USER_PIP) install --no-compile --no-deps .venv-install/*.whl
	$(AS_USER) ../examples/nnx_model.py
	$(USER_PIP) install --no-compile .venv-install/*.whl
	$(AS_USER) -m zoo train --config=llama_collage --config.steps=2 --config.optimizer.warmup_steps=0 \
		--config.model.layers=1 --config.model.width=64 --config.eval_batches=1 --config.sample_tokens=0 \
		--workdir=runs/tiny
	$(AS_USER) -m zoo export --model=runs/tiny --output=tiny-model --dtype=bfloat16
	$(AS_USER) -m zoo train --config=finetune_chat --config.init_from=tiny-model \
		--config.data.source=../examples/chats.jsonl --workdir=runs/mine
	$(AS_USER) -m zoo sample --model=runs/mine --chat --prompt="Name three rivers."
	$(AS_USER) -m zoo export --model=runs/mine --output=runs/my-model
	test -s .venv-install/runs/my-model/model.safetensors
	$(AS_USER) -m zoo export --model=runs/mine --output=runs/my-model.gguf --quantize=q4_0
	test -s .venv-install/runs/my-model.gguf

# The tests that compile for a TPU skip without this. Not every platform or package index has it.
tpu-compiler: $(VENV)/dev.installed
	$(BIN)/python -m pip install --quiet --no-compile --constraint requirements/dev.txt 'jax[tpu]'

# The tests that compile for an H100 skip without this. It takes about 4 GB, and needs no GPU.
cuda-compiler: $(VENV)/dev.installed
	$(BIN)/python -m pip install --quiet --no-compile --constraint requirements/dev.txt 'jax[cuda13]'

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
