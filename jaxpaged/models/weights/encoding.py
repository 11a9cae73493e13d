"""Turns a parameter from one encoding into another, a slab at a time and through the host."""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpaged.models.weights.forms import Encoding, Shape, array_layout, encoding_of
from pallas_kernels.formats.blocks import IQ4_LEVELS, WORD, BlockType, Quantised, array_of
from pallas_kernels.xla.dequantize import dequantize

Values = np.ndarray | Quantised  # On the host.
Blocks = Annotated[Array, "blocks 32"]

_SLAB = 2**23  # Elements read and converted at once.
_BATCH = 2**18  # Elements in a call to the device. One shape means one compile.
# The levels at which a block's largest weight is tried. Past the last level, it is clipped.
_PEAKS = (-127, -134, -120, -113, 113, 120, 106)


def encode(
    read: Callable[[slice], Values],
    shape: Shape,
    encoding: Encoding,
    empty: Callable[[Shape, np.dtype], np.ndarray] = np.empty,
) -> Values:
    """Returns a parameter in ``encoding``. ``read`` gives any range of its first axis."""
    array = empty(*array_layout(shape, encoding))
    for rows in slabs(shape):
        array[rows] = _converted(read(rows), encoding)
    return Quantised(array, encoding) if isinstance(encoding, BlockType) else array


def slabs(shape: Shape) -> list[slice]:
    """Splits the first axis into ranges that are small enough to convert at once."""
    step = max(1, _SLAB // math.prod(shape[1:]))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def to_floats(values: Values) -> np.ndarray:
    """Dequantises blocks to float32, exactly, and returns floats as they are."""
    if not isinstance(values, Quantised):
        return values
    blocks = values.words.reshape(-1, values.words.shape[-1])
    convert = functools.partial(_dequantize, kind=values.kind)
    return _in_batches(convert, blocks, values.kind).reshape(values.shape)


def _converted(values: Values, encoding: Encoding) -> np.ndarray:
    if encoding_of(values) == encoding:
        return array_of(values)
    values = to_floats(values)
    if not isinstance(encoding, BlockType):
        return values
    blocks = np.asarray(values, np.float32).reshape(-1, encoding.weights)
    words = _in_batches(_QUANTISERS[encoding], blocks, encoding).view(WORD)
    return words.reshape(encoding.words_shape(values.shape))


def _in_batches(convert: Callable[..., Any], blocks: np.ndarray, kind: BlockType) -> np.ndarray:
    size = _BATCH // kind.weights
    padded = np.pad(blocks, ((0, -len(blocks) % size), (0, 0)))
    return np.concatenate([*map(convert, np.split(padded, len(padded) // size))])[: len(blocks)]


@functools.partial(jax.jit, static_argnames="kind")
def _dequantize(blocks: Array, kind: BlockType) -> Array:
    return dequantize(Quantised(blocks[:, None], kind), jnp.float32)


@jax.jit
def _to_q8_0(values: Blocks) -> Array:
    scale = (abs(values).max(axis=1, keepdims=True) / 127).astype(jnp.float16)
    codes = jnp.clip(jnp.round(_safe_divide(values, scale)), -127, 127).astype(jnp.int8)
    return _packed(scale, lax.bitcast_convert_type(codes, jnp.uint8))


@jax.jit
def _to_iq4_nl(values: Blocks) -> Array:
    """Quantises each block with that of a few scales which leaves the least squared error."""
    low, high = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    largest = jnp.where(high > -low, high, low)
    tried = _nearest_level(
        _safe_divide(values, largest) * jnp.array(_PEAKS)[:, None, None], IQ4_LEVELS
    )
    overlap, power = (tried * values).sum(axis=2), (tried * tried).sum(axis=2)
    best = (overlap * overlap / power).argmax(axis=0)[None]
    scale = jnp.take_along_axis(overlap / power, best, axis=0).T.astype(jnp.float16)
    codes = _nearest_level(_safe_divide(values, scale), tuple(range(16))).astype(jnp.uint8)
    return _packed(scale, codes[:, :16] | codes[:, 16:] << 4)


def _nearest_level(x: Array, heights: tuple[int, ...]) -> Array:
    """Returns, for each ``x``, the entry of ``heights`` at the nearest of IQ4's levels."""
    result = jnp.full_like(x, heights[0])
    for below, level, height in zip(IQ4_LEVELS, IQ4_LEVELS[1:], heights[1:], strict=False):
        result = jnp.where(x > (below + level) / 2, height, result)
    return result


def _safe_divide(values: Array, scale: Array) -> Array:
    return values / jnp.where(scale == 0, 1, scale)


def _packed(scale: Array, codes: Array) -> Array:
    return jnp.concatenate([lax.bitcast_convert_type(scale[:, 0], jnp.uint8), codes], axis=1)


_QUANTISERS = {BlockType.Q8_0: _to_q8_0, BlockType.IQ4_NL: _to_iq4_nl}
