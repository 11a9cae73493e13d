"""Which axis of each weight a mesh splits, and the products over weights so split."""

import re
from typing import Annotated

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxpaged.device.sharding import AXIS, along, devices, split
from jaxpaged.models.weights.linear import look_up, project
from pallas_kernels.formats.blocks import Matrix, array_of

# A block's first products split their outputs and its last its inputs, so it needs one sum.
# Further names in a path are those of a user's wrappers.
_AXES = {
    r"((q|k|v|gate|up)_proj|embed_tokens(_per_layer)?|lm_head)(\.\w+)*\.weight": 0,
    r"(o|down)_proj(\.\w+)*\.weight": 1,
    r"experts(\.\w+)+": 0,
}


def split_axis(name: str, shape: tuple[int, ...], mesh: Mesh | None) -> int | None:
    """Returns the axis that the mesh splits, or None if the weight is replicated."""
    for pattern, axis in _AXES.items():
        if mesh is not None and re.search(rf"(^|\.){pattern}$", name):
            return None if shape[axis] % devices(mesh) else axis
    return None


def split_project(
    x: Annotated[Array, "tokens in"],
    matrices: tuple[Annotated[Matrix, "out in"], ...],
    mesh: Mesh | None,
    axis: int | None,
) -> tuple[Annotated[Array, "tokens out"], ...]:
    if axis is not None and any(array_of(m).shape[axis] % devices(mesh) for m in matrices):
        axis = None  # A block cannot be cut, so such a matrix is replicated.

    def part(x: Array, matrices: tuple[Matrix, ...]) -> tuple[Array, ...]:
        products = project(x, *matrices)
        return lax.psum(products, AXIS) if axis == 1 else products

    if axis is None:
        return part(x, matrices)
    if axis == 0:
        return split(part, mesh, (along(None), along(0)), along(1))(x, matrices)
    return split(part, mesh, (along(1), along(1)), along(None))(x, matrices)


def split_look_up(
    tokens: Annotated[Array, "tokens"],
    table: Annotated[Matrix, "vocab width"],
    dtype: DTypeLike,
    mesh: Mesh | None,
    axis: int | None,
) -> Annotated[Array, "tokens width"]:
    def own_rows(tokens: Array, table: Matrix) -> Array:
        owner, row = jnp.divmod(tokens, len(table))
        is_here = owner == lax.axis_index(AXIS)
        return lax.psum(jnp.where(is_here[:, None], look_up(table, row, dtype), 0), AXIS)

    if axis is None:
        return look_up(table, tokens, dtype)
    return split(own_rows, mesh, (along(None), along(0)), along(None))(tokens, table)
