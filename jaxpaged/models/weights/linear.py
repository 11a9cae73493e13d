"""The only ways in which a layer reads a matrix: a product, a grouped product and a look-up."""

from typing import Annotated, Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxpaged.models.weights.forms import check_not_cast
from pallas_kernels import api
from pallas_kernels.formats.blocks import Matrix, Quantised
from pallas_kernels.xla.dequantize import dequantize

# A step multiplies on its cache's backend, `with matmul_backend(kv.backend)`. Everything else,
# such as training and the dense oracle, stays with XLA. It is part of jit's cache key.
matmul_backend = jax.make_user_context("xla")


def project(
    x: Annotated[Array, "tokens in"], *matrices: Annotated[Matrix, "out in"]
) -> tuple[Annotated[Array, "tokens out"], ...]:
    """Returns ``x @ matrix.T`` for each matrix, in float32."""
    return api.project(x, tuple(map(_checked, matrices)), backend=matmul_backend.value)


def project_grouped(
    x: Annotated[Array, "rows in"],
    matrices: Annotated[Matrix, "count out in"],
    chosen: Annotated[Array, "rows"],
) -> Annotated[Array, "rows out"]:
    """Multiplies each row by its chosen matrix, in float32. An invalid choice gives zeros."""
    return api.project_grouped(x, _checked(matrices), chosen, backend=matmul_backend.value)


def look_up(
    table: Annotated[Matrix, "vocab width"], rows: Any, dtype: DTypeLike
) -> Annotated[Array, "rows width"]:
    return dequantize(_checked(table)[rows], dtype)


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
