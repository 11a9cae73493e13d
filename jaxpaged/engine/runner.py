"""Owns the cache on the device, and pads the engine's work to a few compiled shapes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxpaged.batch import Batch
from jaxpaged.cache.group import Held
from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.pages import Pool
from jaxpaged.cache.rehearsal import describe_policy
from jaxpaged.cache.transfer import BLOCK
from jaxpaged.engine import programs
from jaxpaged.engine.programs import FlatModel, Ledger, Result
from jaxpaged.engine.sizing import Sizes
from jaxpaged.io.fingerprint import fingerprint
from jaxpaged.params import SamplingParams
from jaxpaged.sampling import Draws
from jaxpaged.sharding import place

Draw = tuple[SamplingParams, int, int, int]  # As `Draws.of` takes it.
NO_DRAW: Draw = (SamplingParams(temperature=0), 0, 0, 0)


class Runner:
    def __init__(self, model: FlatModel, sizes: Sizes, backend: str, deterministic: bool) -> None:
        self.model, self.sizes, self.deterministic = model, sizes, deterministic
        on_cpu = jax.default_backend() == "cpu"
        if deterministic:
            # XLA orders its sums by shape, so only one shape for everything gives equal bits.
            self.token_buckets, self.head_buckets = ([32], [8]) if on_cpu else ([256], [64])
            self.decode_buckets = []
            self.seats = self.token_buckets[0]
        else:
            self.token_buckets = _ladder(32, 4 if on_cpu else 2, sizes.chunk_size)
            # A lossy policy ends a row's chunk at each multiple of its interval.
            short = [x for x in sizes.needs.intervals if 32 < x < sizes.chunk_size]
            self.token_buckets = sorted({*self.token_buckets, *short})
            self.head_buckets = [1, 8, 64]
            self.decode_buckets = sorted({1, *_ladder(8, 2, sizes.max_seqs)})
            self.seats = sizes.max_seqs
        needs = sizes.needs
        # A context may have a backup, and a running prompt may leave a root for its replies.
        self.slots = sizes.max_contexts * (2 if needs.releases else 1) + 2 * sizes.max_seqs
        self._create = functools.partial(
            PagedKV.create,
            needs.spec,
            num_pages=sizes.num_pages,
            max_seqs=self.slots,
            max_len=sizes.max_len,
            page_size=needs.page_size,
            dtype=needs.dtype,
            retention=needs.policies,
            chunk_size=self.token_buckets[-1],
        )
        self.backend = backend
        self.reset()
        self.backend = self.kv.backend

    @functools.cached_property
    def kv(self) -> PagedKV:
        """Made when needed, so that a lack of memory after a reset fails one call and not all."""
        return self._create(backend=self.backend)

    def reset(self) -> None:
        """Gives back the pools. The next step starts with empty ones."""
        self.__dict__.pop("kv", None)
        zeros = dict.fromkeys(self.sizes.num_pages, np.zeros(self.slots, np.int32))
        self._ledger = Ledger(self.sizes.num_pages, zeros, zeros, np.zeros(self.slots, np.int32))
        self._ledger_is_here = True

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        return fingerprint(self.model.build())

    @functools.cached_property
    def lossy_policies(self) -> dict[str, str]:
        needs = self.sizes.needs
        return {
            group: describe_policy(policy, needs.spec, group, needs.page_size)
            for group, policy in needs.policies.items()
            if policy.interval
        }

    @property
    def ledger(self) -> Ledger:
        """The table after all that has been launched. Reading it waits for the device."""
        if not self._ledger_is_here:
            self._ledger, self._ledger_is_here = jax.device_get(self._ledger), True
        return self._ledger

    def share(self, source: int, slot: int, length: int) -> None:
        table, self._ledger, status = programs.share(
            self.kv.table, np.array([source, slot, length], np.int32)
        )
        self.kv, self._ledger_is_here = self.kv.replace(table=table), False
        if np.asarray(status).any():
            raise RuntimeError(f"the page table refused a cut to {length} that it had allowed")

    def unshared(self, slot: int) -> dict[str, int]:
        return jax.tree.map(int, programs.unshared(self.kv.table, slot))

    def unload(self, slot: int) -> tuple[dict[str, Held], dict[int, Pool]]:
        """A sequence's rows, and each layer's resident pages, on the host."""
        rows = jax.device_get(programs.held_by(self.kv.table, slot))
        pages: dict[int, Pool] = {}
        for group, row in rows.items():
            firsts = range(0, max(int(row.size), 1), BLOCK)
            blocks = [jax.device_get(programs.read_block(self.kv, group, slot, x)) for x in firsts]
            pages |= jax.tree.map(lambda *x, size=row.size: np.concatenate(x)[:size], *blocks)
        return rows, pages

    def load(self, slot: int, length: int, rows: dict[str, Held], pages: dict[int, Pool]) -> None:
        """The inverse of ``unload``, into an empty slot."""
        table, self._ledger = programs.adopt(self.kv.table, slot, length, rows)
        self.kv, self._ledger_is_here = self.kv.replace(table=table), False
        for group, row in rows.items():
            layers = {layer: pages[layer] for layer in self.kv.spec.owners(group)}
            for first in range(0, max(int(row.size), 1), BLOCK):
                block = jax.tree.map(lambda x, at=first: _padded_rows(x[at:], BLOCK), layers)
                self.kv = programs.write_block(self.kv, group, slot, first, block)

    def fresh_rows(self, length: int) -> dict[str, Held]:
        return jax.device_get(programs.fresh_rows(self.kv.table, length))

    def forward(
        self, slots: Sequence[int], chunks: Sequence[Sequence[int]], size: int | None = None
    ) -> tuple[Result, jax.Array]:
        """Launches a step. Returns its result, and every token's output before the head."""
        tokens = [token for chunk in chunks for token in chunk]
        size = size or bucket(self.token_buckets, len(tokens))
        rows, counts = min(size, self.seats), [len(chunk) for chunk in chunks]
        batch = Batch(_padded(slots, rows), _padded(tokens, size), _padded(counts, rows))
        return self._step(programs.forward, batch, "invariant" if self.deterministic else "mixed")

    def decode(
        self,
        slots: Sequence[int],
        tokens: Sequence[int] | jax.Array,
        draws: Sequence[Draw],
        size: int | None = None,
    ) -> tuple[Result, jax.Array]:
        """As ``forward``, with a draw. ``tokens`` may be the last step's, still on the device."""
        size = size or bucket(self.decode_buckets, len(slots))
        mesh = self.kv.spec.mesh
        fed = tokens if isinstance(tokens, jax.Array) else place(_padded(tokens, size), mesh)
        batch = Batch(_padded(slots, size), fed, _padded([1] * len(slots), size))
        drawing = np.bool_(any(draw is not NO_DRAW for draw in draws))
        return self._step(programs.decode, batch, _draws(draws, size), drawing)

    def _step(self, program: Callable[..., Any], *arguments: Any) -> tuple[Result, jax.Array]:
        self.kv, self._ledger, result, states = program(self.model, self.kv, *arguments)
        self._ledger_is_here = False
        return result, states

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        return np.concatenate([np.asarray(x)[: n.stop - n.start] for n, x in self._heads(hidden)])

    def draw_processed(
        self, logits: np.ndarray, processed: np.ndarray, draw: Draw
    ) -> tuple[int, float]:
        """A token from one row of processed logits, and its log-probability before processing."""
        token, _ = programs.draw(processed[None], _draws([draw], 1))
        return np.asarray(token).item(), np.asarray(programs.score(logits[None], token)).item()

    def swap(self, model: FlatModel) -> None:
        self.model = model
        self.__dict__.pop("fingerprint", None)

    def score(self, hidden: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        """The log-probability of the token that follows each output."""
        parts = [programs.score(x, _padded(tokens[n], len(x))) for n, x in self._heads(hidden)]
        return np.concatenate(jax.device_get(parts))[: len(hidden)]

    def draw(self, hidden: np.ndarray, draws: Sequence[Draw]) -> list[tuple[int, float]]:
        """A token after each output, and its log-probability."""
        parts = [programs.draw(x, _draws(draws[n], len(x))) for n, x in self._heads(hidden)]
        tokens, logprobs = (np.concatenate(x).tolist() for x in zip(*parts, strict=True))
        return list(zip(tokens, logprobs, strict=True))[: len(hidden)]

    def _heads(self, hidden: np.ndarray) -> Iterator[tuple[slice, jax.Array]]:
        """Logits, a bucket of rows at a time. Only the last bucket has padding."""
        for start in range(0, len(hidden), self.head_buckets[-1]):
            part = hidden[start : start + self.head_buckets[-1]]
            logits = programs.head(
                self.model, _padded_rows(part, bucket(self.head_buckets, len(part)))
            )
            yield slice(start, start + len(part)), logits

    def warmup(self, empty_slot: int) -> Iterator[bool]:
        """Runs every program at every shape on idle rows, and pauses after each."""
        for size in self.decode_buckets:
            self.decode([], [], [], size)
            yield True
        for size in self.token_buckets:
            result, _ = self.forward([], [], size)
            yield True
        for size in self.head_buckets:
            hidden = np.zeros((size, result.last.shape[1]), result.last.dtype)
            self.draw(hidden, [NO_DRAW] * size)
            self.score(hidden, [0] * size)
            yield True
        self.fresh_rows(0)
        self.load(empty_slot, 0, *self.unload(empty_slot))
        self.share(empty_slot, empty_slot, 0)
        self.unshared(empty_slot)
        for layer in range(len(self.kv.spec.layers)):
            self.kv.read(empty_slot, layer)
        _ = self.fingerprint, self.lossy_policies


def bucket(sizes: Sequence[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)


def _ladder(first: int, ratio: int, top: int) -> list[int]:
    return [first * ratio**i for i in range(top.bit_length()) if first * ratio**i < top] + [top]


def _padded(values: Sequence[int], size: int) -> Any:
    array = np.zeros(size, np.int32)
    array[: len(values)] = values
    return array


def _padded_rows(array: np.ndarray, size: int) -> np.ndarray:
    padded = np.zeros((size, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array[:size]
    return padded


def _draws(draws: Sequence[Draw], size: int) -> Draws:
    return Draws.of([*draws, *[NO_DRAW] * (size - len(draws))])
