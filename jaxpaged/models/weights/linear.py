"""The only ways in which a layer reads a matrix: a matmul, a grouped matmul and a look-up."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxpaged.device.sharding import AXIS, along, devices, split
from jaxpaged.models.weights.forms import check_not_cast
from pallas_kernels import api
from pallas_kernels.formats.blocks import Matrix, Quantised, array_of
from pallas_kernels.xla.dequantize import dequantize

# A step multiplies on its cache's backend, `with matmul_backend(kv.backend)`. Everything else,
# such as training and the dense oracle, stays with XLA. It is part of jit's cache key.
matmul_backend = jax.make_user_context("xla")


def project(
    x: Annotated[Array, "tokens in"],
    matrices: tuple[Annotated[Matrix, "out in"], ...],
    mesh: Mesh | None = None,
    axis: int | None = None,
) -> tuple[Annotated[Array, "tokens out"], ...]:
    """Returns ``x @ matrix.T`` in float32, for matrices that the mesh splits along ``axis``."""
    if axis is not None and any(array_of(m).shape[axis] % devices(mesh) for m in matrices):
        axis = None  # A block cannot be cut, so such a matrix is replicated.

    def part(x: Array, matrices: tuple[Matrix, ...]) -> tuple[Array, ...]:
        products = api.project(x, tuple(map(_checked, matrices)), backend=matmul_backend.value)
        return lax.psum(products, AXIS) if axis == 1 else products

    if axis is None:
        return part(x, matrices)
    if axis == 0:
        return split(part, mesh, (along(None), along(0)), along(1))(x, matrices)
    return split(part, mesh, (along(1), along(1)), along(None))(x, matrices)


def project_grouped(
    x: Annotated[Array, "rows in"],
    matrices: Annotated[Matrix, "count out in"],
    chosen: Annotated[Array, "rows"],
) -> Annotated[Array, "rows out"]:
    """Multiplies each row by its chosen matrix, in float32. An invalid choice gives zeros."""
    return api.project_grouped(x, _checked(matrices), chosen, backend=matmul_backend.value)


def look_up(
    tokens: Annotated[Array, "tokens"],
    table: Annotated[Matrix, "vocab width"],
    dtype: DTypeLike,
    mesh: Mesh | None,
    axis: int | None,
) -> Annotated[Array, "tokens width"]:
    def own_rows(tokens: Array, table: Matrix) -> Array:
        owner, row = jnp.divmod(tokens, len(table))
        is_here, rows = owner == lax.axis_index(AXIS), dequantize(_checked(table)[row], dtype)
        return lax.psum(jnp.where(is_here[:, None], rows, 0), AXIS)

    if axis is None:
        return dequantize(_checked(table)[tokens], dtype)
    return split(own_rows, mesh, (along(None), along(0)), along(None))(tokens, table)


def _checked(matrix: Matrix) -> Matrix:
    if not isinstance(matrix, Quantised):
        return matrix
    return Quantised(_frozen(check_not_cast(matrix).words), matrix.kind)


@jax.custom_jvp
def _frozen(words: Array) -> Array:
    return words


def _refuse_to_vary(operands: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
    if not isinstance(tangents[0], SymbolicZero):
        raise TypeError(
            'a quantised matrix cannot be trained: load the model with weights="float", '
            "or differentiate only other parameters, such as a LoRA's"
        )
    return operands[0], tangents[0]


_frozen.defjvp(_refuse_to_vary, symbolic_zeros=True)
