"""Lays out a head of which only a part is rotated, so that its pairs are those of ``Rope``.

The kernels turn dim ``i`` with dim ``i + dim // 2``. So the rotated part's two halves go to the
fronts of the head's two halves. Queries and keys get the same order, which leaves their products
as they were.
"""

from typing import Annotated

import jax.numpy as jnp
from jax import Array


def join_rotated(
    rotated: Annotated[Array, "... rotated"], rest: Annotated[Array, "... rest"]
) -> Annotated[Array, "... rotated+rest"]:
    """Joins a part whose first half turns with its second, and a part that does not turn."""
    (a, b), (c, d) = (jnp.split(x, 2, axis=-1) for x in (rotated, rest))
    return jnp.concatenate([a, c, b, d], axis=-1)


def without_rotated(head: Annotated[Array, "... dim"], rotated_dim: int) -> Array:
    """Returns the ``rest`` that ``join_rotated`` was given."""
    halves = jnp.split(head, 2, axis=-1)
    return jnp.concatenate([half[..., rotated_dim // 2 :] for half in halves], axis=-1)
