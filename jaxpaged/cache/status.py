"""Failures as values, since compiled code cannot raise."""

import enum
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxpaged import validate
from jaxpaged.device.forks import check_not_forked

T = TypeVar("T")


class Status(enum.IntEnum):
    """What became of a row of a step, or of a slot in an edit. A refused one is left as it was.

    Attributes:
        OK: It was done.
        NO_PAGES: A pool has too few free pages.
        ROW_FULL: The append is longer than ``chunk_size``, or would pass ``max_len``.
        NOT_RESIDENT: It needs a page or a query that the cache no longer has.
        BAD_BATCH: A slot, count, token id or position is not valid.
        NOT_FINITE: The model gave a NaN or an infinity.
    """

    OK = 0
    NO_PAGES = 1
    ROW_FULL = 2
    NOT_RESIDENT = 3
    BAD_BATCH = 4
    NOT_FINITE = 5


def refuse(status: Array, where: Array | bool, code: Status) -> Array:
    """Gives ``code`` to the rows in ``where``. An earlier refusal stands."""
    return jnp.where((status == Status.OK) & where, jnp.int32(code), status)


def check_slots(slots: Array, max_seqs: int, active: Array | bool = True) -> Array:
    """Refuses an active row whose slot does not exist, or is an earlier active row's too."""
    repeated = jnp.tril((slots[:, None] == slots) & active, -1).any(axis=1)
    bad = active & ((slots < 0) | (slots >= max_seqs) | repeated)
    return refuse(jnp.zeros(slots.shape, jnp.int32), bad, Status.BAD_BATCH)


def rowwise(change: Callable[..., tuple[T, Array]], **arguments: ArrayLike) -> tuple[T, Array]:
    """Calls ``change`` on scalars or arrays, flattened. The status has their broadcast shape."""
    check_not_forked()
    arrays = jnp.broadcast_arrays(*(validate.int32s(*item) for item in arguments.items()))
    changed, status = change(*(x.ravel() for x in arrays))
    return changed, status.reshape(arrays[0].shape)
