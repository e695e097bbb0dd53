# Every target sets up what it needs first, so each one works in a fresh clone.

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
INSTALLED_SLOW := .venv/.installed-slow
INSTALLED_BENCH := .venv/.installed-bench
BENCHMARKS := $(sort $(filter-out benchmarks/_%,$(wildcard benchmarks/*.py)))

# For `make bench` and `make bench-peers`, as in: make bench-peers DEVICE=cuda PEERS_FLAGS="--only mlp --rounds 5"
DEVICE ?= cpu
PEERS_FLAGS ?=
FIRST_JOB_FLAGS ?=
# For `make test-gpu-offline`: all, job, tests or bench
STAGE ?= all
# For `make test` and `make test-end-to-end`: one for each core, up to 4. With 0, the tests run in pytest's own process.
PROCESSES ?= logical
# For `make chaos`
SEED ?= 0
WITH_POSTGRES := $(if $(ONNXFIT_TEST_POSTGRES_URL),,bash .ci/with-postgres)
# A file's tests share their fixtures, so they stay in one process. The files keep their order, from tests/tiers.py.
IN_PARALLEL := --numprocesses $(PROCESSES) --maxprocesses 4 --dist loadfile --no-loadscope-reorder
# onnxruntime-training replaces onnxruntime, so it has an environment of its own.
ORT_TRAINING := .venv-onnxruntime-training-$(DEVICE)

# For the benchmarks' peers and other scripts that import these libraries without onnxfit.
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
# The tests start hundreds of processes, and without bytecode each would compile its imports anew.
test test-end-to-end: export PYTHONDONTWRITEBYTECODE :=
# Many tests are of the CPU's own code, which a job with `device: auto` would pass by on a machine with a GPU.
test test-end-to-end test-slow chaos: export CUDA_VISIBLE_DEVICES :=

.DEFAULT_GOAL := help
.PHONY: help install demo serve test test-end-to-end test-slow test-gpu gpu-wheels test-gpu-offline chaos lint docs bench bench-first-job bench-peers

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-17s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

install: $(INSTALLED) ## Make .venv with onnxfit (editable) and its test tools

demo: install ## Make a model and drifted data in out/demo, and retrain it
	$(BIN)/python examples/demo.py

serve: install ## Run the service and its dashboard on http://127.0.0.1:8000
	$(BIN)/onnxfit serve

test: install ## Run the tests, in under 10 minutes on two cores
	$(BIN)/pytest $(IN_PARALLEL) -m 'not end_to_end and not slow and not gpu'

test-end-to-end: install ## Run the tests of whole programs: faults, the browser, replicas, the compiler; they need PostgreSQL
	$(WITH_POSTGRES) $(BIN)/pytest $(IN_PARALLEL) -m 'end_to_end and not slow and not gpu'

test-slow: $(INSTALLED_SLOW) ## Run the slow tests; they need PostgreSQL, and download a few models from huggingface.co
	$(WITH_POSTGRES) $(BIN)/pytest -m 'slow and not gpu'
	bash .ci/accept training auto

test-gpu: install ## Run the tests that need a CUDA device
	$(BIN)/pytest -m gpu

gpu-wheels: ## Collect in .gpu-wheels what `make test-gpu-offline` needs
	$(PYTHON) scripts/offline_gpu collect

test-gpu-offline: DEVICE = cuda
test-gpu-offline: ## On a GPU machine with torch and no network: a job, the tests and a benchmark; STAGE=job runs one
	$(PYTHON) scripts/offline_gpu $(STAGE) --device $(DEVICE)

chaos: install ## Run 200 jobs through 100 kills, on SQLite and on PostgreSQL; SEED=n gives other ones
	CHAOS_SEED=$(SEED) $(WITH_POSTGRES) $(BIN)/pytest --capture=no tests/end_to_end/chaos/full.py

lint: install ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install ## Write the references in docs/ from the code
	$(BIN)/python docs/generate.py

bench: bench-first-job bench-peers ## Run all the benchmarks
	@for script in $(BENCHMARKS); do echo "$$script"; $(BIN)/python "$$script" || exit; done

bench-first-job: $(INSTALLED_BENCH)-cpu $(ORT_TRAINING)/.installed ## Time whole jobs with an empty cache, beside their peers
	$(BIN)/python -m benchmarks.first_job $(FIRST_JOB_FLAGS)

bench-peers: $(INSTALLED_BENCH)-$(DEVICE) $(ORT_TRAINING)/.installed ## Time a step against torch, JAX and onnxruntime-training
	$(BIN)/python -m benchmarks.peers --device $(DEVICE) $(PEERS_FLAGS)

# One pip call resolves everything, so that torchvision (which onnx2torch imports) matches torch.
$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable '.[test]'
	@touch $@

$(INSTALLED_SLOW): $(INSTALLED)
	$(BIN)/python -m pip install --editable '.[slow]'
	@touch $@

$(INSTALLED_BENCH)-cpu: $(INSTALLED_SLOW)
	$(BIN)/python -m pip install --editable '.[bench]'
	@touch $@

# JAX uses the CUDA libraries that came with torch, so its plugin is the one for their version.
$(INSTALLED_BENCH)-cuda: $(INSTALLED_BENCH)-cpu
	$(BIN)/python -m pip install "jax[cuda$$($(BIN)/python -c 'import torch; print(torch.version.cuda.split(".")[0])')]"
	@touch $@

# Its wheels end at Python 3.12. Where there is none, the benchmark goes on, and says that this peer is missing.
$(ORT_TRAINING)/.installed: | $(BIN)/pip
	$(PYTHON) -m venv $(ORT_TRAINING)
	-$(ORT_TRAINING)/bin/python -m pip install 'numpy<2' 'onnx==1.16.2' \
		'onnxruntime-training$(if $(filter cpu,$(DEVICE)),-cpu)==1.19.2' && touch $@

# pip marks a usable environment: where Debian's python3-venv is missing, a half-made .venv has a python but no pip.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "onnxfit needs Python 3.11 or later, but $(PYTHON) is $$($(PYTHON) --version 2>/dev/null || echo missing)." >&2; \
		echo "Install a newer one and name it, as in: make install PYTHON=python3.12" >&2; \
		exit 1; }
	$(PYTHON) -m venv .venv
