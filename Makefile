# Each target sets up what it needs. To choose the interpreter: make PYTHON=/path/to/python
PYTHON ?= $(shell sh .ci/find-python)
# Two environments, since the CUDA compiler that the tests use makes JAX warn when it finds no card.
USER_ENV := .venv
TEST_ENV := .venv-test
PEER_ENV := .venv-peers
KVPRESS_ENV := .venv-kvpress
LLAMA_SERVER ?= llama-server
ON_CPU := JAX_PLATFORMS=cpu $(TEST_ENV)/bin/python
PYTEST := $(TEST_ENV)/bin/python -m pytest -n 2 --dist worksteal
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null)
CUDA := $(if $(HAS_GPU),cuda)

.PHONY: demo notebooks ablations test test-slow test-xla test-long soak lint gpu-check gpu-bench bench

demo: $(USER_ENV)/.ready
	$(USER_ENV)/bin/python -m experiments.demo

notebooks: $(USER_ENV)/.ready
	$(USER_ENV)/bin/pip install --quiet --editable ".[notebooks]"
	$(USER_ENV)/bin/jupyter lab notebooks

ablations: $(TEST_ENV)/.ready
	$(ON_CPU) -m experiments.ablations --small

test: $(TEST_ENV)/.ready
	$(PYTEST) -m "not slow"

# Some of them: make test-slow TESTS=tests/api
test-slow: $(TEST_ENV)/.ready
	$(PYTEST) -m "slow and not long" $(TESTS)

# Other tests of the engine use the native backend, and tiny models compile with no optimiser.
test-xla: $(TEST_ENV)/.ready
	TEST_BACKEND=xla TEST_OPTIMISED=1 $(PYTEST) -m xla_too

test-long: $(TEST_ENV)/.ready
	$(PYTEST) -m long $(TESTS)

soak: $(TEST_ENV)/.ready
	$(ON_CPU) -m tests.soak

bench: $(TEST_ENV)/.ready $(PEER_ENV)/.built $(KVPRESS_ENV)/.built
	$(ON_CPU) -m experiments.benchmarks.cpu --peer-python $(PEER_ENV)/bin/python
	$(ON_CPU) -m experiments.benchmarks.scaling
	$(ON_CPU) -m experiments.benchmarks.forks
	$(ON_CPU) -m experiments.benchmarks.request_costs
	$(ON_CPU) -m experiments.benchmarks.steps
	$(ON_CPU) -m experiments.benchmarks.speculation --llama-server $(LLAMA_SERVER)
	$(ON_CPU) -m experiments.benchmarks.conversations
	$(ON_CPU) -m experiments.benchmarks.prompt_files
	$(ON_CPU) -m experiments.benchmarks.startup --peer-python $(PEER_ENV)/bin/python
	$(ON_CPU) -m experiments.benchmarks.memory
	$(ON_CPU) -m experiments.benchmarks.loading
	$(ON_CPU) -m experiments.benchmarks.compression --peer-python $(KVPRESS_ENV)/bin/python
	$(ON_CPU) -m experiments.benchmarks.sweep --peer-python $(KVPRESS_ENV)/bin/python
	$(ON_CPU) -m experiments.benchmarks.uneven_heads
	$(ON_CPU) -m experiments.benchmarks.pasts
	$(ON_CPU) -m experiments.benchmarks.sparse
	$(ON_CPU) -m experiments.benchmarks.server --llama-server $(LLAMA_SERVER)
	$(ON_CPU) -m experiments.benchmarks.harness --peer-python $(PEER_ENV)/bin/python
	$(ON_CPU) -m experiments.benchmarks.quantised --peer-python $(PEER_ENV)/bin/python \
		--file "$$($(ON_CPU) -m tests.io.gguf_helpers)"
	$(ON_CPU) -m experiments.benchmarks.few_bits --peer-python $(PEER_ENV)/bin/python \
		--file "$$($(ON_CPU) -m tests.io.gguf_helpers)"
	$(ON_CPU) -m experiments.benchmarks.hybrid --peer-python $(PEER_ENV)/bin/python
	$(ON_CPU) -m experiments.benchmarks.flagship
	$(ON_CPU) -m experiments.benchmarks.flagship --layers 6 --peer-python $(PEER_ENV)/bin/python

# On a machine that has its own JAX and no network: make gpu-check GPU_PYTHON=python3
GPU_PYTHON ?= $(TEST_ENV)/bin/python
GPU_READY := $(if $(filter $(TEST_ENV)/%,$(GPU_PYTHON)),$(TEST_ENV)/.ready)
NEEDS_GPU := @test -n "$(HAS_GPU)" || { echo "this needs an NVIDIA GPU, and nvidia-smi lists none"; exit 1; }
PARTS ?= card decode prefill cascade weights model model-xla model-int8 model-int4 model-Q4_K

gpu-check: $(GPU_READY)
	$(NEEDS_GPU)
	JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false \
		$(GPU_PYTHON) -m pytest -m "not hub" $(or $(TESTS),tests/kernels tests/models tests/methods/test_quest.py tests/api/test_on_kernels.py)

gpu-bench: $(GPU_READY)
	$(NEEDS_GPU)
	set -e; for part in $(PARTS); do $(GPU_PYTHON) -m experiments.benchmarks.gpu $$part; done

lint: $(TEST_ENV)/.ready
	$(TEST_ENV)/bin/ruff check .
	$(TEST_ENV)/bin/ruff format --check .
	$(TEST_ENV)/bin/clang-format --dry-run -Werror pallas_kernels/native/src/* tests/kernels/emulated/*
	$(TEST_ENV)/bin/lint-imports --no-cache
	$(TEST_ENV)/bin/mypy

$(USER_ENV)/.ready: EXTRAS = $(CUDA)
$(TEST_ENV)/.ready: EXTRAS = test,lint,$(or $(CUDA),cubin)
%/.ready: pyproject.toml pallas_kernels/native/build.py $(wildcard pallas_kernels/native/src/*)
	@test -n "$(PYTHON)" || { echo "no working Python 3.12 or later: install one, or set PYTHON"; exit 1; }
	test -x $*/bin/pip || $(PYTHON) -m venv $*
	$*/bin/pip install --quiet --editable ".$(if $(EXTRAS),[$(EXTRAS)])"
	touch $@

# llama-cpp-python compiles llama.cpp for this CPU, which takes some minutes.
$(PEER_ENV)/.built:
	python3 -m venv $(PEER_ENV)
	$(PEER_ENV)/bin/pip install --quiet torch==2.13.0 transformers llama-cpp-python gguf ml_dtypes \
		"lm-eval[hf]"
	touch $@

# kvpress needs an older transformers than the other peers have.
$(KVPRESS_ENV)/.built:
	python3 -m venv $(KVPRESS_ENV)
	$(KVPRESS_ENV)/bin/pip install --quiet torch==2.13.0 kvpress==0.5.5 "transformers<5.3"
	touch $@
