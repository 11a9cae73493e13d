"""The one matrix product that every dense layer uses."""

from typing import Annotated

import jax.numpy as jnp
from jax import Array, lax


def project(
    x: Annotated[Array, "tokens in"], weight: Annotated[Array, "out in"]
) -> Annotated[Array, "tokens out"]:
    """``x @ weight.T``, accumulated and returned in float32."""
    # A GPU would otherwise multiply float32 with ten bits of mantissa.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum(
        "ti,oi->to", x, weight, precision=precision, preferred_element_type=jnp.float32
    )
