# Every target sets up .venv first, so each one works in a fresh clone.

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
INSTALLED_SLOW := .venv/.installed-slow
BENCHMARKS := $(sort $(filter-out benchmarks/_%,$(wildcard benchmarks/*.py)))

.DEFAULT_GOAL := help
.PHONY: help install demo serve test test-slow lint bench

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

install: $(INSTALLED) ## Make .venv with onnxfit (editable) and its test tools

demo: install ## Start the service and retrain a model through it
	$(BIN)/python examples/demo.py

serve: install ## Run the service on http://127.0.0.1:8000
	$(BIN)/onnxfit serve

test: install ## Run the tests
	$(BIN)/pytest

test-slow: $(INSTALLED_SLOW) ## Run the slow tests; they download two models from huggingface.co
	$(BIN)/pytest -m slow

lint: install ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED_SLOW) ## Run the benchmarks
	@for script in $(BENCHMARKS); do echo "$$script"; $(BIN)/python "$$script" || exit; done

# One pip call resolves everything, so that torchvision (which onnx2torch imports) matches torch.
$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable '.[test]'
	@touch $@

$(INSTALLED_SLOW): $(INSTALLED)
	$(BIN)/python -m pip install --editable '.[slow]'
	@touch $@

# pip marks a usable environment: where Debian's python3-venv is missing, a half-made .venv has a python but no pip.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "onnxfit needs Python 3.11 or later, but $(PYTHON) is $$($(PYTHON) --version 2>/dev/null || echo missing)." >&2; \
		echo "Install a newer one and name it, as in: make install PYTHON=python3.12" >&2; \
		exit 1; }
	$(PYTHON) -m venv .venv
