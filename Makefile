# Every target does its own set-up, in a virtual environment with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
# The newest megatron-core needs Python 3.12 or later, for which constraints.txt pins it.
NEWEST_PYTHON ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python) python3.12)
# A folder with LLaMA-Factory's dpo_en_demo.json and alpaca_en_demo.json, for the benchmarks.
DATA ?= ../shared/real-data

BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard csrc/*/*)
# Most tests keep one core busy, so two run at once. Those with deadlines of seconds then get the machine alone.
TOGETHER := --numprocesses 2 --dist worksteal
INSTALL := -m pip install --quiet --constraint constraints.txt
# Environments installed with --no-compile would otherwise compile torch in every process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-newest test-install test-gpu lint benchmark

# These start more ranks than a machine may have GPUs.
test test-slow test-newest: export CUDA_VISIBLE_DEVICES =

demo: $(VENV)/.installed
	$(BIN)/megatron-ext demo

test: $(VENV)/.tools
	$(BIN)/pytest $(TOGETHER) -m "not slow and not deadline"
	$(BIN)/pytest -m "not slow and deadline"

test-slow: $(VENV)/.tools
	$(BIN)/pytest $(TOGETHER) -m "slow and not deadline"
	$(BIN)/pytest -m "slow and deadline"

test-newest: .venv-newest/.installed
	.venv-newest/bin/pytest $(TOGETHER) -m "parity and not slow"

test-install:
	tests/install.sh $(PYTHON)

test-gpu: $(VENV)/.tools
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else f'torch {torch.__version__} finds no GPU')"
	$(BIN)/pytest -m parity
	$(MAKE) benchmark

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.tools
	$(BIN)/python $(INSTALL) --no-deps liger-kernel
	$(BIN)/python benchmarks/head.py
	$(BIN)/python benchmarks/image_dpo.py
	for suite in dpo memory lora; do $(BIN)/python benchmarks/training.py $$suite --data $(DATA)/dpo_en_demo.json || exit; done
	for suite in sft scaling; do $(BIN)/python benchmarks/training.py $$suite --data $(DATA)/alpaca_en_demo.json || exit; done

$(VENV)/.installed: $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) --editable .
	touch $@

# qwen-agent is there only for the Qwen vocabulary file that it ships.
$(VENV)/.tools: $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) --editable ".[test,lint,media,wandb]"
	$(BIN)/python $(INSTALL) --no-deps qwen-agent
	touch $@ $(VENV)/.installed

.venv-newest/.installed: $(SOURCES)
	test -x .venv-newest/bin/python || $(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python $(INSTALL) --no-compile --editable ".[media]" hypothesis peft psutil pytest pytest-timeout pytest-xdist
	touch $@
