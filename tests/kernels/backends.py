"""The backends that every kernel test faces."""

import jax
import pytest

KERNELS = "pallas" if jax.default_backend() == "gpu" else "interpret"
BACKENDS = ["xla", KERNELS]
# For a case that takes the interpreter too long for `make test`.
SLOW_ON_KERNELS = ["xla", pytest.param(KERNELS, marks=pytest.mark.slow)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
