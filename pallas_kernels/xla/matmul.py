"""The product of activations and weights."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.blocks import Matrix, Quantised
from pallas_kernels.xla.dequantize import dequantize

_FEW_TOKENS = 64
# Elements of a matrix. For few tokens they stay in a CPU's cache, and only a head passes the most.
_WIDENED_FOR_FEW, _WIDENED_AT_MOST = 2**21, 2**27


@functools.partial(jax.jit, static_argnames="on_cpu")
def project(x: Array, matrices: tuple[Matrix, ...], on_cpu: bool) -> tuple[Array, ...]:
    """See ``pallas_kernels.api.project``."""

    def one(matrix: Matrix) -> Array:
        if isinstance(matrix, Quantised) or matrix.itemsize < x.itemsize:
            return _widening(x, matrix, on_cpu)
        return times(x, matrix, on_cpu)

    return tuple(map(one, matrices))


def times(x: Array, matrix: Array, on_cpu: bool) -> Array:
    # A GPU would otherwise multiply float32 with ten bits of mantissa.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None

    def matmul(a: Array, b: Array) -> Array:
        return jnp.einsum("ai,bi->ab", a, b, precision=precision, preferred_element_type="float32")

    if len(x) <= _FEW_TOKENS and on_cpu:
        # XLA repacks the right operand on every call, so that should be the small one.
        return lax.optimization_barrier(matmul(matrix, x)).T
    return matmul(x, matrix)


def _widening(x: Array, matrix: Matrix, on_cpu: bool) -> Array:
    if len(x) == 1 and not isinstance(matrix, Quantised):
        # XLA fuses the widening into a sum, but not into a product.
        return (matrix.astype(x.dtype) * x).sum(axis=1)[None]
    # Unless a matrix has to wait for its input, XLA widens the whole model before the step.
    x, matrix = lax.optimization_barrier((x, matrix))
    at_once = _WIDENED_FOR_FEW if len(x) <= _FEW_TOKENS and on_cpu else _WIDENED_AT_MOST
    parts = math.gcd(len(matrix), 2 ** (matrix.size // at_once).bit_length())
    if parts == 1:
        return times(x, dequantize(matrix, x.dtype), on_cpu)
    slabs = jax.tree.map(lambda whole: whole.reshape(parts, -1, *whole.shape[1:]), matrix)
    products = lax.map(lambda slab: times(x, dequantize(slab, x.dtype), on_cpu), slabs)
    return products.swapaxes(0, 1).reshape(len(x), -1)
