"""The backends that every kernel test faces."""

import os

import jax
import pytest

# Asking JAX would start it, before a process could choose its devices.
ON_GPU = os.environ.get("JAX_PLATFORMS") != "cpu" and jax.default_backend() == "gpu"
KERNELS = "pallas" if ON_GPU else "interpret"
# Those that take float32, and any head dim and page size.
GENERAL = ["xla"] if ON_GPU else ["xla", "native"]
# What the tests of caches, models and engines run on: TEST_BACKEND=xla make test
BACKEND = os.environ.get("TEST_BACKEND") or GENERAL[-1]
BACKENDS = [*GENERAL, KERNELS]
# For a case that takes the interpreter too long for `make test`.
SLOW_ON_KERNELS = [*GENERAL, pytest.param(KERNELS, marks=pytest.mark.slow)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def long(*values, **options):
    """A case that CI leaves out, since it runs a twin."""
    return pytest.param(*values, marks=pytest.mark.long, **options)


LONG_ON_KERNELS = [*GENERAL, long(KERNELS)]
