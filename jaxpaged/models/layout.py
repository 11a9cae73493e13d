"""Which axis of each weight a mesh splits, and the products over weights so split."""

import re
from typing import Annotated

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxpaged.models.linear import project
from jaxpaged.sharding import AXIS, along, devices, split

# A block's first products split their outputs and its last its inputs, so it needs one sum.
_AXES = {
    r"((q|k|v|gate|up)_proj|embed_tokens(_per_layer)?|lm_head)\.weight": 0,
    r"(o|down)_proj\.weight": 1,
    r"experts\.\w+": 0,
}


def split_axis(name: str, shape: tuple[int, ...], mesh: Mesh | None) -> int | None:
    """None replicates the weight: it is small, or the devices do not divide it."""
    for pattern, axis in _AXES.items():
        if mesh is not None and re.search(rf"(^|\.){pattern}$", name):
            return None if shape[axis] % devices(mesh) else axis
    return None


def split_project(
    x: Annotated[Array, "tokens in"],
    weight: Annotated[Array, "out in"],
    mesh: Mesh | None,
    axis: int | None,
) -> Annotated[Array, "tokens out"]:
    if axis is None:
        return project(x, weight)
    if axis == 0:
        return split(project, mesh, (along(None), along(0)), along(1))(x, weight)

    def summed(x: Array, weight: Array) -> Array:
        return lax.psum(project(x, weight), AXIS)

    return split(summed, mesh, (along(1), along(1)), along(None))(x, weight)


def split_look_up(
    tokens: Annotated[Array, "tokens"],
    table: Annotated[Array, "vocab width"],
    mesh: Mesh | None,
    axis: int | None,
) -> Annotated[Array, "tokens width"]:
    def own_rows(tokens: Array, table: Array) -> Array:
        owner, row = jnp.divmod(tokens, len(table))
        return lax.psum(jnp.where((owner == lax.axis_index(AXIS))[:, None], table[row], 0), AXIS)

    if axis is None:
        return table[tokens]
    return split(own_rows, mesh, (along(None), along(0)), along(None))(tokens, table)
