"""Runs a frozen score on one sequence of a cache."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpaged.cache.compression.frozen_score import FrozenScore
from jaxpaged.cache.compression.model_inputs import Projections
from jaxpaged.cache.compression.observation import Observation, Record
from jaxpaged.cache.compression.passing import AttentionRecord, NewTokens, chunk_of, rope_offset
from jaxpaged.cache.compression.reads import MAX_QUERIES
from jaxpaged.cache.compression.tokens import Chunk, Tokens
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import ByToken
from jaxpaged.cache.reading import TokenIndex, index_tokens, take_tokens
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.storage import Storage
from jaxpaged.device.sharding import replicated
from jaxpaged.traced import Traced


class Scored(NamedTuple):
    """A sequence's tokens, and the score of each."""

    tokens: TokenIndex
    scores: ByToken
    positions: ByToken  # Those of `tokens`, with -1 also for the heads that a layer lacks.


class Span(NamedTuple):
    """Where a probe stands, and what it scores."""

    probe_start: Array | int = 0
    start: Array | int = 0
    end: Array | int = 2**31 - 1


def score_tokens(
    kv: Storage,
    slot: Array | int,
    score: FrozenScore,
    pages: int,
    seen: Observation | None,
    projections: Projections | None,
    span: Span = Span(),  # noqa: B008 (immutable)
) -> Scored:
    """Scores a sequence that spans at most ``pages``. ``seen`` must cover what the score reads."""
    pages, record = score.size_for(pages), Record({}, {})
    if seen is not None:
        record = seen.records[score.recorder.key] if score.recorder else record
        seen = seen.only(score.reads)._replace(records={}) if score.reads else None
    index = index_tokens(kv, GLOBAL, slot, pages)
    projections = projections if "output_projection" in score.names else None
    operands = kv, slot, index, seen, record, projections, span, score.programs[pages]
    return Scored(index, *_score(*operands, score.width, score.probe_size))


def all_highest(kv: Storage, slot: Array | int, pages: int) -> Scored:
    """Returns a sequence's tokens with scores of infinity, for probes to replace."""
    index = index_tokens(kv, GLOBAL, slot, pages)
    return Scored(index, *_all_highest(index, kv.spec))


@functools.partial(jax.jit, static_argnums=1)
def _all_highest(index: TokenIndex, spec: KVSpec) -> tuple[ByToken, ByToken]:
    scores = jnp.full(index.positions.shape, jnp.inf, jnp.float32)
    return replicated((scores, _positions(index, spec)), spec.mesh)


@jax.jit
def with_part(whole: Scored, probed: Scored, span: Span) -> Scored:
    """Takes a span's scores from a fork that ran a probe, and whose first tokens are the same."""
    inside = (whole.positions >= span.start) & (whole.positions < span.end)
    return whole._replace(scores=jnp.where(inside, probed.scores, whole.scores))


def _positions(index: TokenIndex, spec: KVSpec) -> ByToken:
    heads = np.array([spec.layers[i].kv_heads for i in spec.owners(GLOBAL)])
    has_head = np.arange(spec.compressed_shape[1]) < heads[:, None]
    return jnp.where(has_head[..., None], index.positions, -1)


@functools.partial(jax.jit, static_argnums=(8, 9))
def _score(
    kv: Storage,
    slot: Array,
    index: TokenIndex,
    seen: Observation | None,
    record: Record,
    projections: Projections | None,
    span: Span,
    program: Traced,
    width: int,
    probe_size: int,
) -> tuple[ByToken, ByToken]:
    """Returns the scores and the positions. What the score does not read is given as zeros."""
    spec, size, every_layer = kv.spec, index.positions.shape[2], []
    matrices = projections() if projections else {}
    for pool_index, number in enumerate(spec.owners(GLOBAL)):
        layer = spec.layers[number]
        positions = index.positions[pool_index, : layer.kv_heads]
        keys, values = take_tokens(kv, index.heads, number, jnp.arange(size))
        queries, scale = jnp.zeros((0, layer.q_heads, layer.head_dim)), jnp.zeros(())
        if seen is not None and seen.queries:
            queries, scale = seen.queries[number], seen.scales[number]
        totals = seen.totals.get(number) if seen else None
        projection = matrices.get(number, jnp.zeros((layer.q_heads, layer.head_dim, width)))
        hidden = seen.hidden.get(number) if seen else None
        tokens = Tokens(
            layer=number,
            length=kv.table.lengths[slot],
            keys=keys,
            values=values,
            positions=positions,
            scored=(positions >= span.start) & (positions < span.end),
            _queries=_last(queries, MAX_QUERIES),
            _first_query=jnp.int32(span.probe_start),
            _scale=scale,
            _totals=jnp.zeros(positions.shape) if totals is None else _held(totals, positions),
            _rope_offset=rope_offset(kv, slot),
            _rope=layer.rope,
            _notes=_held(record.notes[number], positions) if record.notes else None,
            _tallies=record.tallies.get(number),
            _projection=projection.astype(jnp.float32) if width else None,
            _probe=_probe(kv, slot, number, queries, hidden, span, probe_size, width),
        )
        every_layer.append(tokens)

    most_heads = spec.compressed_shape[1]
    scores = [jnp.pad(x, ((0, most_heads - len(x)), (0, 0))) for x in program(every_layer)]
    return replicated((jnp.stack(scores), _positions(index, spec)), spec.mesh)


def _probe(
    kv: Storage,
    slot: Array,
    layer: int,
    queries: Annotated[Array, "n heads dim"],
    hidden: Annotated[Array, "n width"] | None,
    span: Span,
    size: int,
    width: int,
) -> Chunk | None:
    """Returns the probe's tokens, which are the last that were observed."""
    if not size:
        return None
    hidden = None if hidden is None else _last(hidden, size)
    step = {layer: AttentionRecord(_last(queries, size), None, hidden=hidden)}
    count = kv.table.lengths[slot] - span.probe_start
    new = NewTokens(slot=slot, step=step, first=size - count, count=count, at_once=size)
    return chunk_of(kv, new, layer, jnp.arange(size), width)


def _last(x: Array, count: int) -> Array:
    """Returns the last ``count`` tokens, after zeros if there are fewer."""
    return jnp.pad(x, [(max(count - len(x), 0), 0)] + [(0, 0)] * (x.ndim - 1))[-count:]


def _held(by_rank: Array, positions: Array) -> Array:
    return jnp.where(positions >= 0, by_rank[:, : positions.shape[1]], 0)
