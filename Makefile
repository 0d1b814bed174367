# Every target does its own set-up, in a virtual environment with the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
# The newest megatron-core needs Python 3.12 or later. GPU images have 3.12, so the bundle is built with this too.
NEWEST_PYTHON ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python) python3.12)
# A folder with LLaMA-Factory's dpo_en_demo.json and alpaca_en_demo.json, for the benchmarks.
DATA ?= ../shared/real-data

BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard csrc/*/*)
PYTEST := pytest --cpu-seconds
# Most tests keep one core busy, so two run at once. Those with deadlines of seconds then get the machine alone.
TOGETHER := --numprocesses 2 --dist worksteal
INSTALL := -m pip install --quiet --constraint constraints.txt
# Environments installed with --no-compile would otherwise compile torch in every process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-pinned test-floors test-newest test-install soak gpu-bundle test-gpu lint docs benchmark

# These start more ranks than a machine may have GPUs.
test test-slow test-pinned test-floors test-newest test-install: export CUDA_VISIBLE_DEVICES =

demo: $(VENV)/.installed
	$(BIN)/megatron-ext demo

test: $(VENV)/.tools
	$(BIN)/$(PYTEST) $(TOGETHER) -m "not slow and not deadline"
	$(BIN)/$(PYTEST) -m "not slow and deadline"

test-slow: $(VENV)/.vllm
	$(BIN)/$(PYTEST) $(TOGETHER) -m "slow and not deadline"
	$(BIN)/$(PYTEST) -m "slow and deadline"

# Both of those with one start-up, less the layouts that test-floors and test-newest run.
test-pinned: $(VENV)/.vllm
	$(BIN)/$(PYTEST) $(TOGETHER) -m "not deadline and not (releases and backend)"
	$(BIN)/$(PYTEST) -m deadline

test-floors test-newest: test-%: .venv-%/.installed
	.venv-$*/bin/$(PYTEST) $(TOGETHER) -m releases

test-install:
	tests/install.sh $(PYTHON)

# In a mount namespace of its own, where it can make a small disk to fill.
soak: $(VENV)/.tools
	unshare --map-root-user --mount $(BIN)/python -m tests.soak

gpu-bundle:
	tests/gpu/bundle.sh $(NEWEST_PYTHON)

# With a bundle it runs on the machine's own packages, and installs nothing from a network. PART picks parts,
# and LIMIT bounds their seconds.
ifeq ($(wildcard gpu-bundle),)
test-gpu: $(VENV)/.peers
	tests/gpu/run.sh $(BIN)/python $(PART)
else
test-gpu:
	tests/gpu/run.sh $(PYTHON) $(PART)
endif

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.tools
	$(BIN)/python docs/generate.py

benchmark: $(VENV)/.peers
	$(BIN)/python benchmarks/head.py
	$(BIN)/python benchmarks/image_dpo.py
	for suite in dpo memory lora experts hybrid; do $(BIN)/python benchmarks/training.py $$suite --data $(DATA)/dpo_en_demo.json || exit; done
	for suite in sft traces distill scaling; do $(BIN)/python benchmarks/training.py $$suite --data $(DATA)/alpaca_en_demo.json || exit; done
	for suite in groups single scaling; do $(BIN)/python benchmarks/sampling.py $$suite --data $(DATA)/alpaca_en_demo.json || exit; done
	for suite in cp ep length; do $(BIN)/python benchmarks/layout_memory.py $$suite || exit; done

$(VENV)/.peers: $(VENV)/.tools
	$(BIN)/python $(INSTALL) --no-deps liger-kernel
	touch $@

# vLLM's own Python checks our exports, in a process that alone has this folder on its path. It takes 0.7 GB.
$(VENV)/.vllm: $(VENV)/.tools tests/serving/requirements.txt
	rm -rf $(VENV)/optional-vllm
	$(BIN)/python $(INSTALL) --no-deps --no-compile --target $(VENV)/optional-vllm --requirement tests/serving/requirements.txt
	touch $@

$(VENV)/.installed: $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) --editable .
	touch $@

# qwen-agent is there only for the Qwen vocabulary file that it ships. flash-linear-attention and Transformer
# Engine stay off the path, where Transformers and megatron-core would take them. The tests that run them add it.
$(VENV)/.tools: $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) --no-compile --editable ".[test,lint,media,wandb]"
	$(BIN)/python $(INSTALL) --no-deps qwen-agent
	$(BIN)/python $(INSTALL) --no-deps --upgrade --target $(VENV)/optional einops fla-core transformer-engine
	touch $@ $(VENV)/.installed

.venv-floors/.installed .venv-newest/.installed: .venv-%/.installed: $(SOURCES) constraints-%.txt
	test -x .venv-$*/bin/python || $(NEWEST_PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --no-compile --constraint constraints-$*.txt --editable ".[media]" \
		hypothesis peft psutil pytest pytest-timeout pytest-xdist
	touch $@
