"""Traces a ``Compression`` for one model, so that it stays as it was when the user passed it."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxpaged.cache.compression.frozen_score import FrozenScore
from jaxpaged.cache.limits import Limits, limits_of, period_of
from jaxpaged.cache.protocols import Compression
from jaxpaged.cache.registry import is_registered
from jaxpaged.cache.spec import KVSpec
from jaxpaged.traced import Traced


class FrozenCompression(struct.PyTreeNode):
    """A method as programs. Its budgets and arrays are data, so new ones compile nothing."""

    score: FrozenScore
    select: dict[int, Traced]  # By the same numbers of pages as the score's programs.
    limits: Limits
    rerotate: bool = struct.field(pytree_node=False)
    period: int | None = struct.field(pytree_node=False)


def freeze_compression(
    method: Compression, score: FrozenScore, spec: KVSpec, page_size: int
) -> FrozenCompression:
    """Traces a method's ``select`` for the sizes at which its ``score`` is frozen."""
    trace = _trace_select_once if is_registered(method) else _trace_select
    return FrozenCompression(
        score=score,
        limits=limits_of(method, spec, page_size),
        select={
            pages: trace(method, repr(method), spec, pages * page_size) for pages in score.programs
        },
        rerotate=method.rerotate,
        period=period_of(method),
    )


def _trace_select(method: Compression, spelling: str, spec: KVSpec, size: int) -> Traced:
    """Traces ``select``. The ``spelling`` tells apart the equal budgets 1 and 1.0."""
    shape = *spec.compressed_shape, size

    def select(scores: Array, positions: Array, length: Array) -> Array:
        return jnp.broadcast_to(method.select(scores, positions, length, spec), shape) & (
            positions >= 0
        )

    array = jax.ShapeDtypeStruct
    return Traced.of(
        select, array(shape, jnp.float32), array(shape, jnp.int32), array((), jnp.int32)
    )


_trace_select_once = functools.lru_cache(maxsize=256)(_trace_select)
