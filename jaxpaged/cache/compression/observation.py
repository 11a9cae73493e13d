"""Records what scores read that no page holds, from the steps that a sequence takes."""

import functools
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpaged.cache.compression.passing import NewTokens, chunk_of
from jaxpaged.cache.compression.reads import CHUNK_SIZES, Reads, Recorder
from jaxpaged.cache.compression.totals import add_attention, rank_room
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.reading import LayerReader, global_heads
from jaxpaged.cache.storage import Storage
from jaxpaged.device.sharding import replicated
from jaxpaged.traced import Traced
from pallas_kernels.ragged import NOWHERE

ByRank = Annotated[Array, "kv_heads ranks"]  # A number for each token, in the order of `Tokens`.


class Record(NamedTuple):
    """What one score's ``note`` and ``tally`` have given, by layer."""

    notes: dict[int, ByRank]
    tallies: dict[int, Any]


class Observation(NamedTuple):
    """The record of one sequence's tokens from position ``start`` to ``end``, by global layer."""

    start: Array
    end: Array
    queries: dict[int, Annotated[Array, "n heads dim"]]  # The last ones.
    scales: dict[int, Annotated[Array, ""]]
    hidden: dict[int, Annotated[Array, "n width"]]
    totals: dict[int, ByRank]
    records: dict[str, Record]  # By the recorder's key.
    sinks: dict[int, Annotated[Array, "heads"]]  # With the queries, for layers that have them.

    def covers(self, reads: Reads) -> bool:
        """Returns whether it has every kind of record that ``reads`` asks for."""
        return (
            reads.queries <= max((x.shape[-3] for x in self.queries.values()), default=0)
            and (bool(self.hidden) or not reads.hidden)
            and (bool(self.totals) or not reads.totals)
            and all(x.key in self.records for x in reads.recorders)
        )

    def only(self, reads: Reads) -> "Observation":
        """Returns it without the kinds of record that ``reads`` leaves out."""
        seen = self._replace(records={x.key: self.records[x.key] for x in reads.recorders})
        seen = seen if reads.totals else seen._replace(totals={})
        return seen if reads.queries else seen._replace(queries={}, scales={}, sinks={})


def empty_observation(kv: Storage, reads: Reads, width: int = 0) -> Observation:
    """Returns a record of no token. ``width`` is that of the ``hidden`` that it may read."""
    seen = _empty_observation(kv, reads.queries, width * reads.hidden, reads.totals)
    return seen._replace(records={x.key: _empty_record(kv, x.programs[1]) for x in reads.recorders})


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _empty_observation(kv: Storage, queries: int, width: int, totals: bool) -> Observation:
    layers = {i: kv.spec.layers[i] for i in kv.spec.owners(GLOBAL)}
    queried = layers if queries else {}
    empty = Observation(
        start=jnp.int32(0),
        end=jnp.int32(0),
        queries={i: jnp.zeros((queries, x.q_heads, x.head_dim)) for i, x in queried.items()},
        scales={i: jnp.zeros(()) for i in queried},
        hidden={i: jnp.zeros((queries, width)) for i in layers if width},
        totals={i: jnp.zeros((x.kv_heads, rank_room(kv))) for i, x in layers.items() if totals},
        records={},
        sinks={i: jnp.zeros(x.q_heads) for i, x in queried.items() if x.has_sinks},
    )
    return replicated(empty, kv.spec.mesh)


@jax.jit
def _empty_record(kv: Storage, program: Traced) -> Record:
    notes, tallies = program.results
    empty = Record(
        notes={i: jnp.zeros((len(x), rank_room(kv))) for i, x in notes.items()},
        tallies=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tallies),
    )
    return replicated(empty, kv.spec.mesh)


def observe(
    kv: Storage, seen: Observation, recorders: Iterable[Recorder], new: NewTokens
) -> Observation:
    """Adds a sequence's newest tokens. The records of any other recorders are given up."""
    size = CHUNK_SIZES[new.at_once > 1]
    records = {
        x.key: _record(kv, seen.records[x.key], seen.end, new, x.programs[size], size, x.width)
        for x in sorted(recorders, key=lambda x: x.key)  # In one order, as hosts must agree.
    }
    return _observe(kv, seen._replace(records={}), new)._replace(records=records)


@jax.jit
def _observe(kv: Storage, seen: Observation, new: NewTokens) -> Observation:
    end, step = kv.table.lengths[new.slot], new.step
    goes_on = seen.end == end - new.count

    def remember(old: Array, given: Any) -> Array:
        nth = jnp.arange(len(old)) + new.count  # Among the old tokens and then the new.
        latest = given.at[new.first + nth - len(old)].get(mode="clip")
        is_old = jnp.expand_dims(nth < len(old), range(1, old.ndim))
        return jnp.where(is_old, old.at[nth].get(mode="clip"), latest)

    totals = {i: jnp.where(goes_on, x, 0) for i, x in seen.totals.items()}
    seen = seen._replace(
        start=jnp.where(goes_on, seen.start, end - new.count),
        end=end,
        queries={i: remember(x, step[i].queries) for i, x in seen.queries.items()},
        scales={i: jnp.float32(step[i].scale) for i in seen.queries},
        sinks={i: cast(Array, step[i].sinks) for i in seen.sinks},
        hidden={i: remember(x, step[i].hidden) for i, x in seen.hidden.items()},
        totals=totals and add_attention(kv, totals, new),
    )
    return replicated(seen, kv.spec.mesh)


@functools.partial(jax.jit, static_argnums=(5, 6))
def _record(
    kv: Storage, old: Record, old_end: Array, new: NewTokens, program: Traced, size: int, width: int
) -> Record:
    """Runs a recorder's ``program`` over the new tokens, ``size`` at a time."""
    heads = global_heads(kv, new.slot)
    readers = {i: LayerReader.of(kv, heads, i) for i in kv.spec.owners(GLOBAL)}

    def add(index: Array, record: Record) -> Record:
        nth = index * size + jnp.arange(size)
        notes, tallies = program(
            [chunk_of(x, new.step[i], new.first, new.count, nth, width) for i, x in readers.items()]
        )
        for layer, own in notes.items():
            ranks = readers[layer].own(heads.counts)[:, None] - new.count + nth
            place = jnp.arange(len(own))[:, None], jnp.where(nth < new.count, ranks, NOWHERE)
            notes[layer] = record.notes[layer].at[place].set(own, mode="drop")
        return Record(notes, jax.tree.map(jnp.add, record.tallies, tallies))

    goes_on = old_end == kv.table.lengths[new.slot] - new.count
    old = old._replace(tallies=jax.tree.map(lambda x: jnp.where(goes_on, x, 0), old.tallies))
    return replicated(lax.fori_loop(0, -(-new.count // size), add, old), kv.spec.mesh)
