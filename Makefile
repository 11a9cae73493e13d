# Each target sets up what it needs. To choose the interpreter: make PYTHON=/path/to/python
PYTHON ?= $(shell sh .ci/find-python)
# Two environments, since the CUDA compiler that the tests use makes JAX warn when it finds no card.
USER_ENV := .venv
TEST_ENV := .venv-test
PYTEST := $(TEST_ENV)/bin/python -m pytest -n 2 --dist worksteal
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null)
CUDA := $(if $(HAS_GPU),cuda)

.PHONY: demo test test-slow gpu-check lint

demo: $(USER_ENV)/.ready
	$(USER_ENV)/bin/python -m experiments.demo

test: $(TEST_ENV)/.ready
	$(PYTEST) -m "not slow"

test-slow: $(TEST_ENV)/.ready
	$(PYTEST) -m slow

# On a machine that has its own JAX and no network: make gpu-check GPU_PYTHON=python3
GPU_PYTHON ?= $(TEST_ENV)/bin/python
gpu-check: $(if $(filter $(TEST_ENV)/%,$(GPU_PYTHON)),$(TEST_ENV)/.ready)
	@test -n "$(HAS_GPU)" || { echo "gpu-check needs an NVIDIA GPU, and nvidia-smi lists none"; exit 1; }
	JAX_PLATFORMS=cuda,cpu $(GPU_PYTHON) -m pytest -m "not hub" tests/kernels tests/models

lint: $(TEST_ENV)/.ready
	$(TEST_ENV)/bin/ruff check .
	$(TEST_ENV)/bin/ruff format --check .
	$(TEST_ENV)/bin/mypy

$(USER_ENV)/.ready: EXTRAS = $(CUDA)
$(TEST_ENV)/.ready: EXTRAS = test,lint,$(or $(CUDA),cubin)
%/.ready: pyproject.toml
	@test -n "$(PYTHON)" || { echo "no working Python 3.12 or later: install one, or set PYTHON"; exit 1; }
	test -x $*/bin/pip || $(PYTHON) -m venv $*
	$*/bin/pip install --quiet --editable ".$(if $(EXTRAS),[$(EXTRAS)])"
	touch $@
