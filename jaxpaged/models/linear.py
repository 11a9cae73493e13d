"""The one matrix product that every dense layer uses."""

from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, lax

_FEW_TOKENS = 64


def project(
    x: Annotated[Array, "tokens in"], weight: Annotated[Array, "out in"]
) -> Annotated[Array, "tokens out"]:
    """``x @ weight.T``, accumulated and returned in float32."""
    # A GPU would otherwise multiply float32 with ten bits of mantissa.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None

    def product(a: Array, b: Array) -> Array:
        return jnp.einsum("ai,bi->ab", a, b, precision=precision, preferred_element_type="float32")

    if len(x) <= _FEW_TOKENS and jax.default_backend() == "cpu":
        # XLA repacks the right operand on every call, so that should be the small one.
        return lax.optimization_barrier(product(weight, x)).T
    return product(x, weight)
