"""Runs a frozen score on one sequence of a cache."""

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpaged.cache.compression.frozen_score import FrozenScore
from jaxpaged.cache.compression.model_inputs import Projections
from jaxpaged.cache.compression.observation import Observation, Record
from jaxpaged.cache.compression.passing import AttentionRecord, chunk_of
from jaxpaged.cache.compression.reads import MAX_QUERIES
from jaxpaged.cache.compression.tokens import Tokens
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import ByToken
from jaxpaged.cache.reading import LayerReader, TokenIndex, index_tokens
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
    pages, scores = score.size_for(pages), []
    index = index_tokens(kv, GLOBAL, slot, pages)
    matrices = _call(projections) if "output_projection" in score.names else {}
    # A layer at a time, so that alike layers share one small program, and its memory.
    for layer, program in score.programs[pages].items():
        reader, given = LayerReader.of(kv, index.heads, layer), _given(score, seen, layer)
        operands = reader, index.positions, given._replace(projection=matrices.get(layer)), span
        scores.append(_score_layer(*operands, program, score.width, score.probe_size))
    return Scored(index, *_stack(scores, index, kv.spec))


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
    return jnp.where(spec.has_head[..., None], index.positions, -1)


class _Given(NamedTuple):
    """What a score reads of one layer beside its pages. It is None for what is not read."""

    first_query: Array | int = 0  # The queries of a past are not known.
    queries: Array | None = None
    scale: Array | None = None
    sinks: Array | None = None
    hidden: Array | None = None
    totals: Array | None = None
    notes: Array | None = None
    tallies: Any = None
    projection: Array | None = None


def _given(score: FrozenScore, seen: Observation | None, layer: int) -> _Given:
    if seen is None or not score.reads:
        return _Given()
    seen = seen.only(score.reads)
    [record] = seen.records.values() or [Record({}, {})]
    by_layer = seen.queries, seen.scales, seen.sinks, seen.hidden, seen.totals, *record
    return _Given(seen.start, *(x.get(layer) for x in by_layer))


@jax.jit
def _call(projections: Projections) -> dict[int, Array]:
    return projections()


@functools.partial(jax.jit, static_argnums=(5, 6))
def _score_layer(
    reader: LayerReader,
    all_positions: ByToken,
    given: _Given,
    span: Span,
    program: Traced,
    width: int,
    probe_size: int,
) -> Annotated[Array, "most_heads tokens"]:
    """Runs a layer's program. It gets zeros for what it does not read, and XLA leaves those out."""
    layer, heads, positions = reader.spec, reader.heads, reader.own(all_positions)
    keys, values = (x.astype(jnp.float32) for x in reader.take(jnp.arange(positions.shape[1])))

    def or_zeros(x: Array | None, *shape: int) -> Array:
        return jnp.zeros(shape) if x is None else x.astype(jnp.float32)

    queries, probe = or_zeros(given.queries, 0, layer.q_heads, layer.head_dim), None
    if probe_size:  # Its tokens are the last that were observed.
        hidden = None if given.hidden is None else _last(given.hidden, probe_size)
        record, count = (
            AttentionRecord(_last(queries, probe_size), None, hidden=hidden),
            heads.length - span.probe_start,
        )
        probe = chunk_of(reader, record, probe_size - count, count, jnp.arange(probe_size), width)
    tokens = Tokens(
        length=heads.length,
        keys=keys,
        values=values,
        bias=reader.take_bias(jnp.arange(positions.shape[1])),
        positions=positions,
        scored=(positions >= span.start) & (positions < span.end),
        _layer=0,  # A traced program takes only the arrays.
        _queries=_last(queries, MAX_QUERIES),
        _first_query=jnp.int32(jnp.maximum(span.probe_start, given.first_query)),
        _scale=or_zeros(given.scale),
        _totals=_held(or_zeros(given.totals, *positions.shape), positions),
        _rope_offset=heads.rope_offset,
        _rope=layer.rope,
        _notes=None if given.notes is None else _held(given.notes, positions),
        _tallies=given.tallies,
        _projection=or_zeros(given.projection, layer.q_heads, layer.head_dim, width)
        if width
        else None,
        _probe=probe,
        _sinks=or_zeros(given.sinks, layer.q_heads) if layer.has_sinks else None,
    )
    return jnp.pad(program(tokens), ((0, all_positions.shape[1] - layer.kv_heads), (0, 0)))


@functools.partial(jax.jit, static_argnums=2)
def _stack(scores: list[Array], index: TokenIndex, spec: KVSpec) -> tuple[ByToken, ByToken]:
    return replicated((jnp.stack(scores), _positions(index, spec)), spec.mesh)


def _last(x: Array, count: int) -> Array:
    """Returns the last ``count`` tokens, after zeros if there are fewer."""
    return jnp.pad(x, [(max(count - len(x), 0), 0)] + [(0, 0)] * (x.ndim - 1))[-count:]


def _held(by_rank: Array, positions: Array) -> Array:
    return jnp.where(positions >= 0, by_rank[:, : positions.shape[1]], 0)
