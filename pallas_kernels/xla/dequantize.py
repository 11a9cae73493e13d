"""The values that quantised blocks stand for. Each is a code, times a scale, plus an offset."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.formats.blocks import IQ4_LEVELS, MXFP4_LEVELS, BlockType, Matrix, Quantised


def dequantize(matrix: Matrix, dtype: DTypeLike) -> Array:
    """Returns the matrix in ``dtype``. In float32 that is exact."""
    return (_values(matrix) if isinstance(matrix, Quantised) else matrix).astype(dtype)


@jax.jit
def _values(matrix: Quantised) -> Array:
    pairs, nbytes = lax.bitcast_convert_type(matrix.words, jnp.uint8), matrix.kind.nbytes
    runs = pairs.reshape(-1, 2 * matrix.words.shape[-1])[:, : matrix.blocks_in_run * nbytes]
    return _DECODERS[matrix.kind](runs.reshape(-1, nbytes)).reshape(matrix.shape)


def _half(blocks: Array, at: int) -> Array:
    return lax.bitcast_convert_type(blocks[:, at : at + 2], jnp.float16).astype("float32")[:, None]


def _fields(packed: Array, bits: int, run: int) -> Array:
    """Unpacks values of ``bits`` bits: of each ``run`` bytes, first the lowest bits of all."""
    shifts = jnp.arange(0, 8, bits, dtype=jnp.uint8)[:, None]
    values = packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1
    return values.reshape(len(packed), -1).astype(jnp.int32)


def _scaled(codes: Array, scales: Array, minima: Array | None = None) -> Array:
    """Cuts the codes into equal groups, and gives each its scale."""
    values = codes.reshape(*scales.shape, -1) * scales[..., None]
    return values if minima is None else values - minima[..., None]


def _signed(packed: Array) -> Array:
    return lax.bitcast_convert_type(packed, jnp.int8)


def _five_bits(packed: Array) -> Array:
    return _fields(packed[:, 4:], 4, 16) | _fields(packed[:, :4], 1, 1) << 4


def _levels(packed: Array) -> Array:
    return jnp.array(IQ4_LEVELS)[_fields(packed, 4, 16)]


def _q2_k(blocks: Array) -> Array:
    scales, minima = jnp.split(_fields(blocks[:, :16], 4, 16), 2, axis=1)
    codes = _fields(blocks[:, 16:80], 2, 32)
    return _scaled(codes, _half(blocks, 80) * scales, _half(blocks, 82) * minima)


def _q3_k(blocks: Array) -> Array:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return _scaled(codes - 4, _half(blocks, 108) * (scales - 32))


def _with_six_bit_scales(blocks: Array, codes: Array) -> Array:
    """Of eight scales, and of eight minima, the first four lend their top bits to the others."""

    def eight(first: Array, low_bits: Array) -> Array:
        return jnp.concatenate([first & 63, low_bits | first >> 6 << 4], axis=1)

    scales = eight(blocks[:, 4:8], blocks[:, 12:16] & 15)
    minima = eight(blocks[:, 8:12], blocks[:, 12:16] >> 4)
    return _scaled(codes, _half(blocks, 0) * scales, _half(blocks, 2) * minima)


def _q5_k(blocks: Array) -> Array:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return _with_six_bit_scales(blocks, codes)


def _q6_k(blocks: Array) -> Array:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _scaled(codes - 32, _half(blocks, 208) * _signed(blocks[:, 192:208]))


def _iq4_xs(blocks: Array) -> Array:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _scaled(_levels(blocks[:, 8:]), _half(blocks, 0) * (scales - 32))


def _mxfp4(blocks: Array) -> Array:
    """Looks each value up, since a multiplication would flush the subnormal ones."""
    with np.errstate(over="ignore", under="ignore"):
        values = np.outer(2.0 ** np.arange(-127, 129), MXFP4_LEVELS).astype(np.float32)
    first = blocks[:, :1].astype(jnp.int32) * len(MXFP4_LEVELS)
    return jnp.asarray(values.ravel())[first + _fields(blocks[:, 1:], 4, 16)][:, None]


# From bytes [blocks, nbytes] to float32 [blocks, groups, weights in a group].
_DECODERS: dict[BlockType, Callable[[Array], Array]] = {
    BlockType.Q4_0: lambda x: _scaled(_fields(x[:, 2:], 4, 16) - 8, _half(x, 0)),
    BlockType.Q4_1: lambda x: _scaled(_fields(x[:, 4:], 4, 16), _half(x, 0), -_half(x, 2)),
    BlockType.Q5_0: lambda x: _scaled(_five_bits(x[:, 2:]) - 16, _half(x, 0)),
    BlockType.Q5_1: lambda x: _scaled(_five_bits(x[:, 4:]), _half(x, 0), -_half(x, 2)),
    BlockType.Q8_0: lambda x: _scaled(_signed(x[:, 2:]), _half(x, 0)),
    BlockType.Q2_K: _q2_k,
    BlockType.Q3_K: _q3_k,
    BlockType.Q4_K: lambda x: _with_six_bit_scales(x, _fields(x[:, 16:], 4, 32)),
    BlockType.Q5_K: _q5_k,
    BlockType.Q6_K: _q6_k,
    BlockType.IQ4_NL: lambda x: _scaled(_levels(x[:, 2:]), _half(x, 0)),
    BlockType.IQ4_XS: _iq4_xs,
    BlockType.MXFP4: _mxfp4,
}
