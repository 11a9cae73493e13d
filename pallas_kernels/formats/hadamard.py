"""The Hadamard transform, which spreads a few huge channels over all of a head's numbers.

It is orthogonal, so it keeps dot products, and it is its own inverse.
"""

from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array


def block_size(dim: int) -> int:
    """Returns how many neighbouring channels are mixed: the largest power of two in ``dim``."""
    return dim & -dim


def hadamard(x: Annotated[Array, "... dim"]) -> Annotated[Array, "... dim"]:
    """Returns the transform of each vector, in float32."""
    size = block_size(x.shape[-1])
    blocks = x.astype(jnp.float32).reshape(*x.shape[:-1], x.shape[-1] // size, size)
    return jnp.matmul(blocks, _matrix(size), precision="highest").reshape(x.shape)


def _matrix(size: int) -> np.ndarray:
    signs = np.ones((1, 1))
    while len(signs) < size:
        signs = np.block([[signs, signs], [signs, -signs]])
    return np.float32(size**-0.5) * signs.astype(np.float32)
