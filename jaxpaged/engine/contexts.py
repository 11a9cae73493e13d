"""Opens, edits and reads contexts, between steps. None of this runs the model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np

from jaxpaged.cache.compression.observation import Observation, empty_observation
from jaxpaged.cache.groups import RECURRENT
from jaxpaged.cache.past.paged import PagedPast, page_past
from jaxpaged.cache.past.value import Past
from jaxpaged.cache.protocols import Pool
from jaxpaged.cache.reading import Resident
from jaxpaged.cache.storage import PageContents, States
from jaxpaged.cache.table.group import TableRows
from jaxpaged.device.memory import memory_advice
from jaxpaged.engine.compression_schedule import CompressionSchedule
from jaxpaged.engine.history import History
from jaxpaged.engine.request import Request
from jaxpaged.engine.runner.runner import Runner, are_finite
from jaxpaged.engine.sequence import Sequence
from jaxpaged.engine.sizing import Sizes
from jaxpaged.engine.snapshots import SnapshotManager
from jaxpaged.errors import OutOfPages, TooLong


class ExportedSnapshot(NamedTuple):
    """An earlier recurrent state of a context, which shares that context's pages."""

    length: int
    states: States
    hidden: Annotated[np.ndarray, "1 hidden"] | None


class ExportedContext(NamedTuple):
    """A context copied to the host."""

    token_ids: list[int]
    rows: dict[str, TableRows]  # By group.
    pages: PageContents | None  # In order. Without them it has to be recomputed.
    hidden: Annotated[np.ndarray, "1 hidden"] | None
    history: History = History()
    # The rest is as in a `Sequence`.
    edited_at: int = 0
    hidden_at_edit: Annotated[np.ndarray, "1 hidden"] | None = None
    observation: Observation | None = None
    states: States | None = None
    snapshots: tuple[ExportedSnapshot, ...] = ()


class Contexts:
    """The open contexts. To change one with the model, add a request with ``Outcome.REPLACE``."""

    def __init__(
        self, runner: Runner, cache: SnapshotManager, schedule: CompressionSchedule, sizes: Sizes
    ) -> None:
        self._schedule, self._sizes = schedule, sizes
        self._runner, self._device, self._cache = runner, runner.cache, cache
        self._promised = 0  # To requests that will open them.
        self._being_edited: set[Sequence] = set()
        self._to_close: set[Sequence] = set()  # When their edit has ended.

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._cache.contexts)

    @property
    def room(self) -> int:
        """How many more can be opened. Cached prefixes give way, but other contexts do not."""
        return max(self._cache.max_contexts - len(self._cache.contexts) - self._promised, 0)

    def check_room(self, count: int) -> None:
        if count > self.room:
            held, most = len(self._cache.contexts) + self._promised, self._cache.max_contexts
            raise OutOfPages(
                f"{held:,} contexts are open and {count:,} more are needed, but "
                f"max_contexts is {most:,}: close some, or raise max_contexts"
            )

    def reserve(self, requests: Iterable[Request]) -> None:
        """Reserves the contexts that these requests will open or replace: all of them, or none."""
        requests = list(requests)
        edited = [x.edited_context for x in requests if x.edited_context is not None]
        if any(context not in self._cache.contexts for context in edited):
            raise ValueError("this context is closed: fork it first if you need it again")
        self.check_room(count := sum(request.num_new_contexts for request in requests))
        self._promised += count
        self._being_edited.update(edited)

    def commit(self, request: Request, sequences: list[Sequence]) -> None:
        if (context := request.edited_context) is None:
            for sequence in sequences:
                self._cache.open(sequence)
        else:
            [sequence] = sequences
            self._cache.add_snapshots(sequence, context.snapshots)  # It may have begun below them.
            self._cache.move(sequence, context)
            if request.observes:  # Only its queries were wanted, and its forks may want them too.
                self._share_observation(context)
            else:
                context.token_ids, context.history = sequence.token_ids, sequence.history
                context.hidden = sequence.hidden
            self._cache.offer(context)
        self._unreserve(request)

    def roll_back(self, request: Request, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self._cache.discard(sequence, request.edited_context)
        self._unreserve(request)

    def fork(self, context: Sequence) -> Sequence:
        self.check_room(1)
        fork = Sequence(context.token_ids, context.history, hidden=context.hidden)
        if context.num_computed:
            self._cache.allocate(fork, context, context.num_computed)
        self._cache.open(fork)
        return fork

    def truncate(self, context: Sequence, length: int) -> bool:
        """Keeps its first ``length`` tokens. Returns False if that needs a released page."""
        if 0 < length < context.num_computed and not self._cache.is_resident(context, length):
            return False
        self._cache.truncate(context, length)
        context.token_ids, context.history = (
            context.token_ids[:length],
            context.history.until(length),
        )
        context.hidden = context.hidden_at_edit if length == context.edited_at else None
        self._cache.offer(context)
        return True

    def close(self, context: Sequence) -> None:
        if context in self._being_edited:
            self._to_close.add(context)
        else:
            self._cache.close(context)

    def logits(self, context: Sequence) -> Annotated[np.ndarray, "vocab"]:
        [(_, logits)] = self._runner.logits_after([context.hidden])
        if not are_finite(row := np.asarray(logits)[0].copy()):
            raise self._runner.overflow(f"the logits after {len(context.token_ids):,} tokens")
        return row

    def pages(self, context: Sequence) -> dict[str, int]:
        return self._device.held_pages(context.slot)

    def read(self, context: Sequence, layer: int) -> Resident:
        keys, values, positions = self._device.read(self._slot_to_read(context), layer)
        self._check_finite(layer, keys, values)
        by_head = self._schedule.is_compressed(context)
        return Resident(keys, values, positions if by_head else positions[:, 0])

    def past(self, context: Sequence) -> Past:
        """Returns all that a context holds, on the host."""
        past = self._device.read_past(
            self._slot_to_read(context), self._schedule.is_compressed(context)
        )
        for layer, keys in past.keys.items():
            self._check_finite(layer, keys, past.values_of(layer))
        for layer, state in past.states.items():
            self._check_finite(layer, *state.values())
        return past

    def page_past(self, past: Past, stored: Mapping[int, Pool]) -> PagedPast:
        """Lays out a checked past for a request's history. Raises if it could never fit."""
        sizes, memory, length = self._sizes, self._sizes.memory, int(past.length)
        sizes.check_fits("the past", length, dropped=length)  # Its pages are not known yet.
        paged = page_past(past, stored, memory, self.fresh_rows(length))
        for group, row in paged.rows.items():
            if row.size > (total := sizes.num_pages[group]):
                raise OutOfPages(
                    f"the past needs {row.size:,} {group} pages, and the pool has {total:,}: "
                    f"compress it, or raise kv_memory or num_pages{memory_advice()}"
                )
        sizes.check_fits("the past", length, History(past=paged).dropped)
        for group in memory.spec.groups:
            end = min(self._schedule.next_eviction(group, length) or length, sizes.max_len)
            held = max(len(paged.layers[i].bias) for i in memory.spec.owners(group))
            width = memory.row_width(group, sizes.max_len, sizes.longest_step)
            most = width * memory.page_size - -end % memory.page_size - (end - length)
            if end > length and held > most and memory.max_pages(group):
                raise TooLong(
                    f"the past has {held:,} tokens in a {group} head, but this LLM's retention "
                    f"leaves room for {max(most, 0):,} at its length: serve it from an LLM that "
                    "keeps more"
                )
        return paged

    def kept(self, context: Sequence) -> Annotated[np.ndarray, "layers kv_heads tokens"]:
        """Returns True for each token that each head of each of the model's layers holds."""
        spec, length = self._runner.spec, len(context.token_ids)
        by_group = {x: self._device.held_tokens(context.slot, x, length) for x in spec.groups}
        kept = np.zeros((*spec.model_shape, length), bool)
        for index, layer in enumerate(spec.layers):
            if layer.group in by_group:
                own = by_group[layer.group][spec.pool_index(index)]
                kept[index, : len(own)] = own
        return kept

    def export(self, context: Sequence) -> ExportedContext:
        rows, pages = (
            ({}, PageContents({})) if context.slot is None else self._device.export(context.slot)
        )
        if not (context.history.past and context.history.past.has_bias):
            pages = pages._replace(biases=None)
        reads = self._schedule.periodic_reads
        seen = context.observation.only(reads) if context.observation and reads else None
        hidden, at_edit, seen = jax.device_get((context.hidden, context.hidden_at_edit, seen))
        return ExportedContext(
            token_ids=context.token_ids,
            rows=rows,
            pages=pages,
            hidden=hidden,
            history=context.history,
            edited_at=context.edited_at,
            hidden_at_edit=at_edit,
            observation=seen,
            states=None if context.slot is None else self._device.read_states(context.slot),
            snapshots=tuple(self._export_snapshots(context, rows)),
        )

    def _export_snapshots(
        self, context: Sequence, rows: dict[str, TableRows]
    ) -> Iterator[ExportedSnapshot]:
        """Yields the snapshots that need no page but their state's, beside those of the context."""
        for snapshot in context.snapshots:
            length = snapshot.num_computed
            if (
                snapshot.slot is not None
                and self._floor(context, rows) <= length < context.num_computed
            ):
                states = self._device.read_states(snapshot.slot)
                yield ExportedSnapshot(length, states, jax.device_get(snapshot.hidden))

    def _floor(self, context: Sequence, rows: dict[str, TableRows]) -> int:
        """Returns the shortest length that a context's attention layers can go back to."""
        floors = (int(rows[group].floor) for group in self._runner.spec.groups)
        return max(context.edited_at, 1, *floors)

    def empty_observation(self) -> Observation | None:
        """Returns an observation of what the retention reads at its interval, if it reads any."""
        reads = self._schedule.periodic_reads
        return jax.device_get(empty_observation(self._device.kv, reads)) if reads else None

    def fresh_rows(self, length: int) -> dict[str, TableRows]:
        """Returns the rows of a fresh run to ``length``, which are empty for lossy policies."""
        return self._device.fresh_rows(length)

    def load(self, exported: ExportedContext) -> Sequence:
        """Opens what ``export`` gave. There must be room."""
        context, length = Sequence(exported.token_ids, exported.history), len(exported.token_ids)
        if length and exported.pages is not None:
            slot = self._cache.allocate(context)
            try:
                self._device.load(slot, length, exported.rows, exported.pages)
                self._device.write_states(slot, exported.states or {})
            except BaseException:
                self._cache.release(context)
                raise
            context.num_computed, context.num_applied = length, len(exported.history.edits)
            context.edited_at = exported.edited_at
            context.hidden, context.hidden_at_edit, context.observation = jax.tree.map(
                self._runner.place, (exported.hidden, exported.hidden_at_edit, exported.observation)
            )
        self._cache.open(context)
        for snapshot in exported.snapshots if context.slot is not None else ():
            if snapshot.length >= self._floor(context, exported.rows):
                self._load_snapshot(context, snapshot)
        return context

    def _load_snapshot(self, context: Sequence, saved: ExportedSnapshot) -> None:
        """Gives a context one of its saved snapshots, if there is a page of state for it."""
        while not self._device.free_pages(RECURRENT):
            if not (self._device.flush() or self._cache.evict()):
                return
        assert context.slot is not None
        snapshot = Sequence(context.token_ids[: saved.length])
        slot = self._cache.allocate(snapshot)
        self._device.load_earlier(context.slot, slot, saved.length, saved.states)
        snapshot.start_from(context, saved.length)
        snapshot.hidden = jax.tree.map(self._runner.place, saved.hidden)
        self._cache.keep_snapshot(context, snapshot)

    def _slot_to_read(self, context: Sequence) -> int:
        """Returns a computed context's slot. An empty one has none, and reads as a free slot."""
        return self._cache.free_slots[-1] if context.slot is None else context.slot

    def _check_finite(self, layer: int, *arrays: Any) -> None:
        if not all(np.isfinite(x).all() for x in arrays):
            held = "states" if layer in self._runner.spec.states else "keys and values"
            raise self._runner.overflow(f"the {held} of layer {layer}")

    def _share_observation(self, context: Sequence) -> None:
        seen = context.observation
        if seen and (seen.totals or seen.records) and context.edited_at:
            return  # Totals and notes go by rank, and a replay may have broken a tie another way.
        for twin in self._cache.contexts:
            if twin.is_computed and twin.is_same_as(context):
                twin.observation = seen

    def _unreserve(self, request: Request) -> None:
        self._promised -= request.num_new_contexts
        if (context := request.edited_context) is not None:
            self._being_edited.remove(context)
            if context in self._to_close:
                self._to_close.remove(context)
                self._cache.close(context)
