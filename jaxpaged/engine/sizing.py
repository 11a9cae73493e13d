"""Chooses the sizes of pools and steps from ``LLM``'s arguments and the machine's memory."""

import bisect
import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxpaged import validate
from jaxpaged.cache.config import Policies, pages_by_group, policies_by_group
from jaxpaged.cache.creation import outruns_positions
from jaxpaged.cache.spec import GLOBAL, KVSpec
from jaxpaged.device import machine
from jaxpaged.device.memory import format_bytes, free_memory, memory_advice
from jaxpaged.engine.memory_model import MemoryModel
from jaxpaged.errors import OutOfPages, TooLong
from jaxpaged.methods.quest import Quest
from jaxpaged.methods.top_tokens import top_tokens_in
from jaxpaged.warning import warn

DEFAULT_MAX_CONTEXTS = 1024
LEAST_CPU_POOLS = 2**28  # Bytes, below which small weights do not cap the default pools.

_MORE_POSITIONS = "overrides={'max_position_embeddings': ...}"


@dataclasses.dataclass(frozen=True)
class Sizes:
    needs: MemoryModel
    num_pages: dict[str, int]
    max_len: int
    asked_max_len: bool
    max_seqs: int
    max_contexts: int
    chunk_size: int

    @property
    def longest(self) -> int:
        """The longest sequence that both ``max_len`` and the pools allow."""
        return self.longest_without(0)

    def longest_without(self, dropped: int) -> int:
        """Likewise, for a sequence that compression has relieved of that many tokens."""
        freed = {GLOBAL: dropped // self.needs.page_size}
        pages = {group: count + freed.get(group, 0) for group, count in self.num_pages.items()}
        return min(self.max_len, self.needs.capacity(pages))

    @property
    def slots(self) -> int:
        """The rows of the page table."""
        return self.needs.slots(self.max_seqs, self.max_contexts)

    def working_bytes(self, weight_bytes: int) -> int:
        """What the tables and the largest step take beside the weights and the pools."""
        needs, lengths = self.needs, (self.max_len, self.chunk_size)
        tables = needs.table_bytes(self.num_pages, self.slots, *lengths)
        tables += needs.notes_bytes(self.num_pages)
        return tables + needs.step_bytes(weight_bytes, self.max_seqs, *lengths)

    def check_fits(self, what: str, length: int, dropped: int = 0) -> None:
        if length <= self.longest_without(dropped):
            return
        needs, positions = self.needs, self.needs.spec.max_positions
        if outruns_positions(needs.spec, needs.policies):
            raise TooLong(
                f"{what} has {length:,} tokens, but max_len is {self.max_len:,}: raise max_len"
            )
        if length > positions or ((self.asked_max_len or dropped) and length > self.max_len):
            beyond = f", and {_MORE_POSITIONS} adds more" if length > positions else ""
            raise TooLong(
                f"{what} has {length:,} tokens, but max_len is {self.max_len:,}: shorten it, or "
                f"raise max_len (the model knows {positions:,} positions{beyond})"
            )
        short = "; ".join(
            f"{needs.pages(group, length):,} {group} pages, and the pool has {pages:,}"
            for group, pages in self.num_pages.items()
            if needs.pages(group, length) > pages
        )
        raise OutOfPages(
            f"{what} has {length:,} tokens, so it needs {short}: "
            f"shorten it, or {remedy(needs, length, self.chunk_size)}"
        )


def choose_sizes(
    spec: KVSpec,
    *,
    weight_bytes: int,
    kv_dtype: np.dtype,
    page_size: int,
    kv_memory: int | None,
    num_pages: int | Mapping[str, int] | None,
    max_len: int | None,
    max_seqs: int | None,
    max_contexts: int,
    chunk_size: int | None,
    retention: Policies,
    sparse: Quest | None = None,
) -> Sizes:
    """Call it once the weights are on the device, since the default pools go by what is free."""
    here, asked = machine.current(), max_len is not None
    page_size = validate.integer("page_size", page_size)
    needs = MemoryModel(spec, page_size, kv_dtype, policies_by_group(spec, retention, page_size))
    needs = needs if sparse is None else _with_quest(needs, sparse)
    length = spec.max_positions if max_len is None else validate.integer("max_len", max_len)
    if length > spec.max_positions and not outruns_positions(spec, needs.policies):
        raise ValueError(
            f"max_len is {length:,}, but the model knows {spec.max_positions:,} positions: "
            f"lower it, pass {_MORE_POSITIONS}, or use a TopTokens with an interval and rerotate"
        )
    seqs = here.max_seqs if max_seqs is None else validate.integer("max_seqs", max_seqs)
    chunk = here.chunk_size if chunk_size is None else chunk_size
    chunk = validate.integer("chunk_size", chunk, most=2**20)
    contexts = validate.integer("max_contexts", max_contexts, least=0, most=2**20)
    if num_pages is not None and kv_memory is not None:
        raise ValueError("kv_memory and num_pages both size the pools: give only one")

    wanted = _Wanted(needs, length, asked, seqs, max_seqs is not None, contexts, chunk)
    if num_pages is not None:
        pages = pages_by_group(spec, num_pages)
    elif kv_memory is not None:
        pages = _split(wanted, kv_memory)
    else:
        pages = _default_pages(wanted, weight_bytes)

    sizes = wanted.within(pages)
    for group, count in pages.items():
        if needs.bound(group) and count < (least := needs.pages(group, sizes.longest)):
            raise ValueError(
                f"one sequence needs up to {least:,} {group} pages, but the pool has {count:,}: "
                f"lower max_len, or {remedy(needs, sizes.longest, chunk)}"
            )
    return sizes


def _with_quest(needs: MemoryModel, sparse: object) -> MemoryModel:
    quest = validate.instance("sparse", sparse, Quest, "a jp.Quest")
    if not quest.layers(needs.spec):
        warn(f"{quest} does nothing, since this model has no global layer after its dense ones")
        return needs
    if not needs.is_compressible or top_tokens_in(needs.policies):
        raise ValueError(
            "Quest evicts nothing, so its layers take no lossy retention: use one or the other"
        )
    return dataclasses.replace(needs, quest=quest)


@dataclasses.dataclass(frozen=True)
class _Wanted:
    """The sizes before the pools have limited those that are only defaults."""

    needs: MemoryModel
    max_len: int
    asked_max_len: bool
    max_seqs: int
    asked_max_seqs: bool
    max_contexts: int
    chunk_size: int

    def within(self, pages: dict[str, int]) -> Sizes:
        length, seqs = self.max_len, min(self.max_seqs, self.chunk_size)
        if not self.asked_max_len:
            # A prompt that fills the pool and is compressed leaves room for as much again.
            fills = 2 if top_tokens_in(self.needs.policies) else 1
            length = min(length, fills * self.needs.capacity(pages))
        if not self.asked_max_seqs:
            seqs = min(seqs, *pages.values())
        return Sizes(
            self.needs, pages, length, self.asked_max_len, seqs, self.max_contexts, self.chunk_size
        )


def _default_pages(wanted: _Wanted, weight_bytes: int) -> dict[str, int]:
    """Pools for a batch, grown for one sequence as long as the machine has room for.

    That sequence needs only a window and a chunk of sliding pages, so it is cheap to add.
    """
    here, needs, chunk = machine.current(), wanted.needs, wanted.chunk_size
    free = free_memory(needs.spec.mesh)

    def allowed(share: float) -> int:
        if here.pools_per_weight_byte is None:
            return int(share * free)
        cap = max(here.pools_per_weight_byte * weight_bytes, LEAST_CPU_POOLS)
        return min(int(share * free), cap)

    every_slot_full = needs.pools(wanted.max_seqs + wanted.max_contexts, wanted.max_len, chunk)
    batch = _split(wanted, min(allowed(here.batch_pool_share), needs.bytes(every_slot_full)))
    most = allowed(here.asked_pool_share if wanted.asked_max_len else here.long_pool_share)

    def grown(length: int) -> dict[str, int]:
        one = needs.pools(1, length, chunk)
        return {g: min(max(batch[g], one[g]), needs.most_pages(g)) for g in batch}

    def too_large(length: int) -> bool:
        pages = grown(length)
        pools, working = needs.bytes(pages), wanted.within(pages).working_bytes(weight_bytes)
        return pools > most or pools + working > free

    return grown(bisect.bisect_left(range(1, wanted.max_len + 1), True, key=too_large))


def _split(wanted: _Wanted, memory: int) -> dict[str, int]:
    """Divides memory so that the groups fill together under a full batch of one length."""
    needs, max_len = wanted.needs, wanted.max_len
    # First, room for one sequence: a whole window, and all of a `max_len` that was asked for.
    least = {g: needs.pages(g, max_len) if needs.bound(g) else 1 for g in needs.policies}
    if wanted.asked_max_len and needs.bytes(one := needs.pools(1, max_len, 0)) <= memory:
        least = one
    if needs.bytes(least) > memory:
        least = dict.fromkeys(least, 1)
    if needs.bytes(least) > memory:
        raise ValueError(
            f"{format_bytes(memory)} of KV memory is less than one page of each group, which "
            f"takes {format_bytes(needs.bytes(least))}: raise kv_memory{memory_advice()}"
        )

    def at(length: int) -> dict[str, int]:
        pools = needs.pools(wanted.max_seqs, length, wanted.chunk_size)
        return {g: max(count, least[g]) for g, count in pools.items()}

    pages = at(bisect.bisect_right(range(1, max_len + 1), memory, key=lambda n: needs.bytes(at(n))))
    used = needs.bytes(pages)
    return {g: min(count * memory // used, needs.most_pages(g)) for g, count in pages.items()}


def remedy(needs: MemoryModel, length: int, chunk: int) -> str:
    """The settings under which one sequence of ``length`` fits."""
    if any(needs.pages(g, length) > needs.most_pages(g) for g in needs.policies):
        return "split the pools over a mesh, since one device cannot address so many pages"
    mebibytes = -(-needs.bytes(needs.pools(1, length, chunk)) // 2**20)
    return (
        f"raise kv_memory or num_pages (max_len={length} with kv_memory='{mebibytes}MiB' holds it)"
        + memory_advice()
    )
