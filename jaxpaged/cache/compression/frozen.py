"""Traces a ``Compression`` for one model, so that it stays as it was when the user passed it."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxpaged.cache.compression.tokens import MAX_QUERIES, ReadLog, Reads, Tokens
from jaxpaged.cache.config import period_of
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import Compression, Score
from jaxpaged.cache.registry import is_registered
from jaxpaged.cache.spec import KVSpec
from jaxpaged.traced import Traced


class FrozenCompression(struct.PyTreeNode):
    """A method as programs. Its budgets and arrays are data, so new ones compile nothing."""

    # By the pages that a sequence is padded to: the score of all layers, and then `select`.
    programs: dict[int, tuple[Traced, Traced]]
    leaves_whole: int  # A sequence of up to this many tokens is left as it is.
    most_kept: int  # By any head.
    packed_pages: int = struct.field(pytree_node=False)  # A compiled size that holds `most_kept`.
    reads: Reads = struct.field(pytree_node=False)
    rerotate: bool = struct.field(pytree_node=False)
    period: int | None = struct.field(pytree_node=False)


def freeze_compression(
    method: Compression,
    spec: KVSpec,
    page_size: int,
    sizes: Sequence[int],
    most_pages: int | None = None,
) -> FrozenCompression:
    """Traces a method, which finds its faults before anything is changed.

    ``sizes`` are the numbers of pages that programs are compiled for, in rising order. With
    ``most_pages``, the method is traced only for the size that holds that many.
    """

    def rounded_up(pages: int) -> int:
        return next((size for size in sizes if size >= pages), sizes[-1])

    # No sequence is longer than this, and sums with it stay within int32.
    leaves_whole, most_kept = (min(x, 2**30) for x in method.kept_limits(spec))
    most_kept = max(most_kept, leaves_whole)
    trace_score = _trace_score_once if is_registered(method.score) else _trace_score
    trace_select = _trace_select_once if is_registered(method) else _trace_select
    programs, reads = {}, Reads()
    for pages in sizes if most_pages is None else [rounded_up(most_pages)]:
        score, more_reads = trace_score(method.score, spec, pages * page_size)
        programs[pages] = score, trace_select(method, spec, pages * page_size)
        reads |= more_reads
    return FrozenCompression(
        programs=programs,
        leaves_whole=leaves_whole,
        most_kept=most_kept,
        packed_pages=rounded_up(-(-most_kept // page_size) + 1),
        reads=reads,
        rerotate=method.rerotate,
        period=period_of(method),
    )


def call_score(score: Score, tokens: Tokens) -> Annotated[Array, "kv_heads tokens"]:
    """Returns a layer's scores in float32. Raises ``ValueError`` if they have the wrong shape."""
    scores: Any = score(tokens)
    if (shape := getattr(scores, "shape", None)) != tokens.positions.shape:
        got = type(scores).__name__ if shape is None else shape
        raise ValueError(
            f"a score must return an array [kv_heads, tokens], here {tokens.positions.shape}: "
            f"got {got} for layer {tokens.layer}"
        )
    return jnp.asarray(scores, jnp.float32)


def _array(*shape: int, dtype: Any = jnp.float32) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def _trace_score(score: Score, spec: KVSpec, size: int) -> tuple[Traced, Reads]:
    log, every_layer = ReadLog(), []
    for index in spec.owners(GLOBAL):
        layer = spec.layers[index]
        keys = _array(layer.kv_heads, size, layer.head_dim)
        tokens = Tokens(
            layer=index,
            length=_array(dtype=jnp.int32),
            keys=keys,
            values=keys,
            positions=_array(layer.kv_heads, size, dtype=jnp.int32),
            _queries=_array(MAX_QUERIES, layer.q_heads, layer.head_dim),
            _scale=_array(),
            _totals=_array(layer.kv_heads, size),
            _log=log,
        )
        every_layer.append(tokens)
    return Traced.of(lambda each: [call_score(score, x) for x in each], every_layer), log.reads


def _trace_select(method: Compression, spec: KVSpec, size: int) -> Traced:
    shape = *spec.compressed_shape, size

    def select(scores: Array, filled: Array) -> Array:
        return jnp.broadcast_to(method.select(scores, filled, spec), shape) & filled

    return Traced.of(select, _array(*shape), _array(*shape, dtype=bool))


_trace_score_once = functools.lru_cache(maxsize=256)(_trace_score)
_trace_select_once = functools.lru_cache(maxsize=256)(_trace_select)
