PYTHON ?= python3
BIN := .venv/bin
# The tests start many interpreters, and each would otherwise compile the source again.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -n 3 --dist worksteal
INSTALLED := .venv/.installed
TORCHFT := .venv/torchft/torchft/__init__.py
# The GPU targets install nothing, so that they run on a GPU image with its own torch. They use
# .venv if there is one. To name another Python: make test-gpu GPU_PYTHON=python3
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
# `make pack-gpu` fills a folder for one version of Python. The GPU targets use that of their own.
PACK := .gpu-pack
PACK_FOR ?= 3.12
GPU_VERSION = $(shell $(GPU_PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
WITH_PACK = env PYTHONPATH="$(CURDIR)/$(PACK)/$(GPU_VERSION)$${PYTHONPATH:+:$$PYTHONPATH}"

.DEFAULT_GOAL := help
.PHONY: help install train chaos soak bench bench-gpu pack-gpu test test-fast test-gpu test-slurm lint format lock

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-11s %s\n", $$1, $$2}' Makefile

install: $(INSTALLED) ## Make .venv from the lock (most other targets do this when needed)

train: $(INSTALLED) ## Train, or resume. Overrides: make train ARGS="train.steps=500"
	@exec $(BIN)/python train.py $(value ARGS)

chaos: $(INSTALLED) ## Train under random faults and compare the bytes. ARGS="--seed 1 --faults 20"
	@exec $(BIN)/ftgpt chaos $(value ARGS)

soak: $(INSTALLED) ## The same, seed after seed, until 2,000 faults have fired. It resumes
	@exec $(BIN)/python -m bench.soak $(value ARGS)

bench: $(TORCHFT) ## Compare ftgpt with the alternatives, for an hour. Some: ARGS="speed stall"
	@exec $(BIN)/python -m bench $(value ARGS)

bench-gpu: ## Time 124M and 1B models on one GPU against tuned loops, within 8 minutes
	@exec $(WITH_PACK) $(GPU_PYTHON) -m bench.gpu $(value ARGS)

# antlr4 is published only as source, and pip installs only wheels for another Python.
pack-gpu: $(INSTALLED) ## Pack what a GPU image without a network lacks. PACK_FOR=3.12 is its Python
	rm -rf $(PACK)/$(PACK_FOR)
	$(BIN)/pip wheel --quiet --no-deps --constraint requirements.lock --wheel-dir $(PACK)/wheels \
		antlr4-python3-runtime
	$(BIN)/pip install --quiet --no-deps --no-compile --constraint requirements.lock \
		--python-version $(PACK_FOR) --only-binary :all: --find-links $(PACK)/wheels \
		--target $(PACK)/$(PACK_FOR) --requirement tests/gpu/packages.txt

test: $(INSTALLED) ## Run every test
	$(PYTEST) $(value ARGS)

test-fast: $(INSTALLED) ## Run the tests that start no training job
	$(PYTEST) -m "not job" $(value ARGS)

test-gpu: ## Run jobs under faults on one GPU and compare the bytes, within 8 minutes
	@exec $(WITH_PACK) $(GPU_PYTHON) tests/gpu/run_on_gpu.py $(value ARGS)

test-slurm: $(INSTALLED) ## Preempt examples/train.sbatch on a Slurm of its own. Needs root
	unshare --net $(BIN)/pytest tests/slurm $(value ARGS)

lint: $(INSTALLED) ## Check style, types and the layering
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED) ## Format the code, and fix what ruff can
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# torch pins its own GPU packages, which differ by platform, so the lock leaves them to it.
lock: $(INSTALLED) ## Rewrite requirements.lock from what .venv holds
	$(BIN)/pip freeze --all --exclude-editable --exclude pip \
		| grep -viE '^(nvidia-|cuda-|triton)' | sed 's/+.*//' > requirements.lock

$(INSTALLED): requirements.lock pyproject.toml | .venv/pyvenv.cfg
	@echo "Installing the locked dependencies into .venv"
	$(BIN)/python -m pip install --quiet --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@

$(TORCHFT): bench/requirements.txt | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/torchft --requirement $<
	@touch $@

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; v = sys.version_info[:2]; sys.exit(None if (3, 11) <= v <= (3, 13) \
		else "ftgpt needs Python 3.11 to 3.13, but $(PYTHON) is %d.%d. " % v \
		+ "Name another: make PYTHON=python3.12 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv .venv || { rm -f $@; exit 1; }
