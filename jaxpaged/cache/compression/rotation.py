"""RoPE on float32 vectors, for keys that move and for scores."""

from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxpaged.cache.layer_specs import Rope

Vectors = Annotated[Array, "... dim"]


def frequencies_of(rope: Rope | None, dim: int) -> Annotated[np.ndarray, "dim//2"]:
    """Returns a frequency for every pair of dims, which is 0 for those that do not rotate."""
    turning = np.array(rope.frequencies if rope else (), np.float32)
    return np.pad(turning, (0, dim // 2 - len(turning)))


def turn(x: Vectors, positions: Annotated[ArrayLike, "..."], frequencies: ArrayLike) -> Vectors:
    """Rotates vectors by more positions, and keeps their lengths."""
    angles = jnp.asarray(positions)[..., None] * jnp.asarray(frequencies)
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def rotate(x: Vectors, positions: Annotated[ArrayLike, "..."], rope: Rope | None) -> Vectors:
    """Applies a layer's RoPE, as attention does to its queries and keys."""
    frequencies = frequencies_of(rope, x.shape[-1])
    return turn(x, positions, frequencies) * _magnitudes(rope, x.shape[-1])


def unrotate(x: Vectors, positions: Annotated[Array, "..."], rope: Rope | None) -> Vectors:
    """Undoes ``rotate``."""
    frequencies = frequencies_of(rope, x.shape[-1])
    return turn(x, -positions, frequencies) / _magnitudes(rope, x.shape[-1])


def _magnitudes(rope: Rope | None, dim: int) -> Annotated[np.ndarray, "dim"]:
    by_pair = np.ones(dim // 2, np.float32)
    if rope is not None:
        by_pair[: len(rope.frequencies)] = rope.magnitude
    return np.tile(by_pair, 2)
