"""Pools in 8 or 4 bits, in which each vector has its own scale. See docs/formats.md.

A vector is rounded by itself, so what is stored of a token never depends on its neighbours.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.formats.fp8 import FP8, from_pool
from pallas_kernels.formats.hadamard import hadamard

Vectors = Annotated[Array, "... dim"]
Each = Annotated[Array, "..."]  # One number for each vector.
Spread = Callable[[Each], Vectors]  # Repeats such a number along its vector.

NEGLIGIBLE = 2.0**-100  # A vector with no larger number is stored as zeros.
INT4_PEAKS = 7.0, 7.35, 7.7, 8.0, 8.35, 8.7, 9.05, 9.4  # Where the largest number is tried.
INT8_PEAKS = (127.0,)
_LARGEST = 2.0**126  # Past it the reciprocal is flushed to zero, so integers become NaN.
_EXPONENT_BITS = 0x7F800000
_TOP_HALF = 0xFFFF0000


class Code(enum.Enum):
    """How a scaled pool holds each number."""

    INT8 = "int8"
    INT4 = "int4"
    FP8 = "float8_e4m3fn"

    @property
    def is_mixed(self) -> bool:
        """Whether the codes are those of a vector's Hadamard transform. Floats need none."""
        return self is not Code.FP8

    @property
    def dtype(self) -> np.dtype:
        """That of the array of codes."""
        return jnp.dtype(jnp.uint8 if self is Code.INT4 else self.value)

    @property
    def scale_dtype(self) -> np.dtype:
        """That of the array of scales."""
        return jnp.dtype(jnp.uint32 if self is Code.INT4 else jnp.float32)

    @property
    def per_byte(self) -> int:
        """How many codes a byte holds."""
        return 2 if self is Code.INT4 else 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaled:
    """Vectors as codes and scales, which ``prep`` and ``attention`` take in place of a pool.

    Attributes:
        codes: A byte for each number. In int4, the low nibbles are the vector's first half, and the
            high ones its second.
        scales: A float32 for each vector. In int4 it is a uint32 that holds a bfloat16 for each
            half, the first in its low bits.
        code: Which of these it is.
    """

    codes: Annotated[Array, "... bytes"]
    scales: Each
    code: Code = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the numbers that it stands for."""
        return *self.codes.shape[:-1], self.codes.shape[-1] * self.code.per_byte


Pool = Annotated[Array, "pages kv_heads page_size dim"] | Scaled
PoolType = DTypeLike | Code
KvType = DTypeLike | tuple[Code, Code]  # One dtype for both pools, or the code of each.


def type_of(pool: Pool) -> PoolType:
    return pool.code if isinstance(pool, Scaled) else pool.dtype


def name_of(pool_type: PoolType) -> str:
    return pool_type.value if isinstance(pool_type, Code) else jnp.dtype(pool_type).name


def codes_of(pool: Pool) -> Array:
    """Returns the array that holds a pool's numbers."""
    return pool.codes if isinstance(pool, Scaled) else pool


def is_mixed(pool: object) -> bool:
    return isinstance(pool, Scaled) and pool.code.is_mixed


def encode(x: Vectors, code: Code) -> Scaled:
    """Rounds vectors. One that holds NaN or an infinity becomes all NaN."""
    x = hadamard(x) if code.is_mixed else x.astype(jnp.float32)
    return Scaled(*round_vectors(x, code, lambda each: each[..., None]), code)


def decode(stored: Scaled) -> Vectors:
    """Returns the float32 vectors that were encoded, as nearly as they are held."""
    return hadamard(dequantize(stored)) if stored.code.is_mixed else dequantize(stored)


def dequantize(stored: Scaled) -> Vectors:
    """Returns each code times its scale, with the Hadamard transform not yet undone."""
    if stored.code is not Code.INT4:
        return from_pool(stored.codes).astype(jnp.float32) * stored.scales[..., None]
    halves = [
        nibbles(stored.codes, half) * half_scale(stored.scales, half)[..., None] for half in (0, 1)
    ]
    return jnp.concatenate(halves, axis=-1)


def nibbles(codes: Array, half: int) -> Array:
    """Returns the int4 codes of the first or second half of each vector, as float32."""
    return (codes.astype(jnp.int32) << 28 - 4 * half >> 28).astype(jnp.float32)


def half_scale(scales: Each, half: int) -> Each:
    """Returns the scale of the first or second half of each int4 vector, as float32."""
    bits = scales & np.uint32(_TOP_HALF) if half else scales << np.uint32(16)
    return lax.bitcast_convert_type(bits, jnp.float32)


def round_vectors(x: Vectors, code: Code, spread: Spread) -> tuple[Array, Each]:
    """Returns the codes and scales of float32 vectors. It also runs inside a Pallas kernel."""
    if code is Code.FP8:
        return _to_fp8(x, spread)
    if code is Code.INT8:
        codes, scale = _to_integers(x, 8, INT8_PEAKS, spread)
        return codes.astype(jnp.int8), scale
    half = x.shape[-1] // 2
    low, low_scale = _to_integers(x[..., :half], 4, INT4_PEAKS, spread)
    high, high_scale = _to_integers(x[..., half:], 4, INT4_PEAKS, spread)
    scales = _bfloat16_bits(low_scale) >> np.uint32(16) | _bfloat16_bits(high_scale)
    return (low & 15 | high << 4).astype(jnp.uint8), scales


def _to_fp8(x: Vectors, spread: Spread) -> tuple[Array, Each]:
    """Scales by the power of two that puts the largest number between 128 and 256."""
    exponents = lax.bitcast_convert_type(x, jnp.int32) & _EXPONENT_BITS
    power = lax.bitcast_convert_type(exponents, jnp.float32).max(axis=-1)
    scale = jnp.maximum(power, NEGLIGIBLE) * 2.0**-7
    inverse_bits = (254 << 23) - lax.bitcast_convert_type(scale, jnp.int32)  # A GPU's `/` rounds.
    inverse = lax.bitcast_convert_type(jnp.maximum(inverse_bits, 0), jnp.float32)
    return (x * spread(inverse)).astype(FP8), scale


def _to_integers(
    x: Vectors, bits: int, peaks: tuple[float, ...], spread: Spread
) -> tuple[Array, Each]:
    """Tries the largest number at each of ``-peaks``, and keeps the codes that point most like x.

    The negative side has one more level, so the scale takes whichever sign puts that number there.
    """
    highest, lowest = x.max(axis=-1), -(-x).max(axis=-1)
    peak = jnp.where(highest >= -lowest, highest, lowest)
    inverse = jnp.where(jnp.abs(peak) < NEGLIGIBLE, 0.0, -1 / peak)
    unit = x * spread(jnp.where(jnp.abs(peak) > _LARGEST, jnp.nan, inverse))

    def codes_at(factor: Array | float) -> Array:
        return jnp.clip(jnp.round(unit * factor), -(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1)

    best_fit, best = peak * 0, peak * 0 + peaks[0]  # In Pallas, a constant has no layout.
    for factor in peaks if len(peaks) > 1 else ():
        codes = codes_at(factor)
        along = (codes * unit).sum(axis=-1)
        fit = along * along / (codes * codes).sum(axis=-1)
        best_fit, best = jnp.maximum(fit, best_fit), jnp.where(fit > best_fit, factor, best)
    codes = codes_at(spread(best))
    # This scale leaves no error along the vector itself, which is where the queries that attend
    # to a key point. Only for zeros is the divisor under 1.
    ratio = (unit * unit).sum(axis=-1) / jnp.maximum((codes * unit).sum(axis=-1), 1.0)
    return codes.astype(jnp.int32), -peak * ratio


def _bfloat16_bits(x: Each) -> Each:
    """Returns the bits of a float32 that is rounded to its top half."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return jnp.where(x == x, bits + np.uint32(0x8000), bits) & np.uint32(_TOP_HALF)
