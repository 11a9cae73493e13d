"""fp8 pools held as bytes, since XLA on a CPU upcasts a whole fp8 array to touch any of it."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

FP8 = jnp.dtype(jnp.float8_e4m3fn)
BYTES = jnp.dtype(jnp.uint8)


def from_pool(x: Array) -> Array:
    """Returns the numbers in what was read from a pool."""
    return lax.bitcast_convert_type(x, FP8) if x.dtype == BYTES else x


def to_pool(x: Array, dtype: DTypeLike) -> Array:
    """Returns ``x`` as a pool of ``dtype`` stores it."""
    if dtype not in (FP8, BYTES):
        return x.astype(dtype)
    largest = float(jnp.finfo(FP8).max)  # There is no infinity, so an overflow would give NaN.
    return lax.bitcast_convert_type(
        jnp.clip(x.astype(jnp.float32), -largest, largest).astype(FP8), dtype
    )
