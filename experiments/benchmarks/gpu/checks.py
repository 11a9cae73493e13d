"""Nothing is timed until its values are right."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from experiments.benchmarks.gpu.cases import Case
from experiments.benchmarks.gpu.contenders import paged
from experiments.benchmarks.gpu.sizes import PAGE
from pallas_kernels import Rows
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import KernelMismatchError


def check(name: str, got: ArrayLike, want: ArrayLike, tolerance: float = 1.5e-2) -> None:
    """Raises unless every token's relative error is small. NaN never passes."""
    x, y = (np.asarray(z).astype(np.float32).reshape(np.shape(want)[0], -1) for z in (got, want))
    error = (np.linalg.norm(x - y, axis=1) / np.linalg.norm(y, axis=1)).max()
    if not error <= tolerance:
        raise KernelMismatchError(f"{name} has a relative error of {error:.2g}, over {tolerance}")


def expected(case: Case) -> np.ndarray:
    """The first layer's output by XLA. Float64 is slow, so it vouches for a few of the tokens."""
    q, k, v = case.layers[0]
    out = np.asarray(jax.jit(paged("xla").attend)(q, k, v, case.table, case.rows))
    tokens = list(reference.tokens_of(case.rows))
    for row, token, position in (tokens[i] for i in (0, len(tokens) // 3, -1)):
        pages = case.table[row, : position // PAGE + 1]
        fields = [0, 1], [position + 1], [0, len(pages)], range(len(pages))
        alone = Rows(*map(jnp.array, fields))
        scale = q.shape[2] ** -0.5
        want, _ = reference.attention(q[token, None], k[pages], v[pages], alone, scale=scale)
        check("the XLA backend", out[token, None], want)
    return out
