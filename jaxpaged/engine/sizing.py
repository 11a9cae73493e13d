"""Chooses the sizes of pools and steps from ``LLM``'s arguments and the machine's memory."""

import bisect
import dataclasses
import functools

from jaxpaged.cache.config import pages_by_group
from jaxpaged.cache.groups import GLOBAL, RECURRENT
from jaxpaged.cache.spec import KVSpec
from jaxpaged.device import machine
from jaxpaged.device.memory import format_bytes, free_memory, memory_advice
from jaxpaged.engine.config import EngineConfig, pool_format_of
from jaxpaged.engine.memory_model import MemoryModel
from jaxpaged.errors import OutOfPages, TooLong

LEAST_CPU_POOLS = 2**28  # Bytes, below which small weights do not cap the default pools.

_FEWEST_EDITED_PAGES = 16
_FEWEST_STATES = 8  # Beside pools whose pages are given, if theirs are not.
_MORE_POSITIONS = "overrides={'max_position_embeddings': ...}"


@dataclasses.dataclass(frozen=True)
class Sizes:
    """An ``EngineConfig`` for one model on one machine, with every size chosen."""

    config: EngineConfig
    memory: MemoryModel
    num_pages: dict[str, int]
    max_len: int
    max_seqs: int
    chunk_size: int

    @classmethod
    def requested(cls, spec: KVSpec, config: EngineConfig) -> "Sizes":
        """Returns the sizes that are asked for or are the defaults, before there are any pools."""
        memory = MemoryModel.checked(
            spec,
            page_size=config.page_size,
            kv_dtype=pool_format_of(config),
            retention=config.retention,
            sparse=config.sparse,
        )
        here, length = machine.current(), config.max_len or spec.max_positions
        if length > spec.max_positions and not memory.outruns_positions:
            raise ValueError(
                f"max_len is {length:,}, but the model knows {spec.max_positions:,} positions: "
                f"lower it, pass {_MORE_POSITIONS}, or compress with an interval and rerotate"
            )
        return cls(
            config=config,
            memory=memory,
            num_pages={},
            max_len=length,
            max_seqs=config.max_seqs or here.max_seqs,
            chunk_size=config.chunk_size or here.chunk_size,
        )

    def with_pools(self, weight_bytes: int) -> "Sizes":
        """Chooses the pools. They go by free memory, so the weights must be on the device."""
        config, memory = self.config, self.memory
        if config.num_pages is not None:
            pages = _with_states(self, pages_by_group(memory.spec, config.num_pages))
        elif config.kv_memory is not None:
            pages = _split(self, int(config.kv_memory))
        else:
            pages = _default_pages(self, weight_bytes)
        sizes = _within(self, pages)
        for group, count in pages.items():
            if memory.max_pages(group) and count < (least := memory.pages(group, sizes.longest)):
                raise ValueError(
                    f"one sequence needs up to {least:,} {group} pages, but the pool has "
                    f"{count:,}: lower max_len, or {self.remedy(sizes.longest)}"
                )
        return sizes

    @functools.cached_property
    def longest(self) -> int:
        """The longest sequence that both ``max_len`` and the pools allow."""
        return self.longest_without(0)

    def longest_without(self, dropped: int) -> int:
        """Returns ``longest`` for a sequence of which compression has dropped that many tokens."""
        if dropped < 0:  # Its past has more keys than positions.
            return self.longest + dropped
        freed = {GLOBAL: dropped // self.memory.page_size}
        pages = {group: count + freed.get(group, 0) for group, count in self.num_pages.items()}
        return min(self.max_len, self.memory.capacity(pages))

    @property
    def slots(self) -> int:
        """The rows of the page table.

        An extension may fork its context, and a prompt stays until its samples have forked. One
        more is for a cached prefix, which cannot give way to a sequence that forks from it, and one
        for a probe. A row that guesses keeps any recurrent state in a fork.
        """
        contexts = self.config.max_contexts * (2 if self.memory.releases else 1)
        backups = self.guessing_step if self.memory.spec.states else 0
        return contexts + 2 * self.max_seqs + 2 + backups

    @functools.cached_property
    def guessing_step(self) -> int:
        """The most tokens of a step that has guesses, or 0 if the engine does not speculate.

        Beyond it, a step's time is mostly arithmetic, so a guess costs as much as it can save.
        """
        if self.config.speculate is None:
            return 0
        return min(2 * machine.current().weight_bound_rows, self.chunk_size, self.longest_step)

    @functools.cached_property
    def longest_step(self) -> int:
        """The tokens of the largest compiled step, which bound what a row appends at once."""
        return (
            machine.current().deterministic_step if self.config.deterministic else self.chunk_size
        )

    @functools.cached_property
    def quarter_of_pools(self) -> int:
        """A quarter of the tokens that the smallest pool holds, in whole pages and at least one."""
        size = self.memory.tokens_per_page
        return min(max(count // 4, 1) * size(group) for group, count in self.num_pages.items())

    def edit_sizes(self, group: str) -> list[int]:
        """Returns the numbers of pages that edits are compiled for, in rising order."""
        width = self.memory.row_width(group, self.max_len, self.longest_step)
        if (usual := self.memory.max_pages(group)) is None:
            return ladder(_FEWEST_EDITED_PAGES, 2, width)
        # Heads that compete may be far longer than a row's pages, but seldom are.
        return ladder(usual, 2, width) if group == GLOBAL and width > 2 * usual else [width]

    def working_bytes(self, weight_bytes: int) -> int:
        """Returns what the tables and the largest step take beside the weights and the pools."""
        memory, lengths = self.memory, (self.max_len, self.chunk_size)
        tables = memory.table_bytes(self.num_pages, self.slots, *lengths)
        tables += memory.method_bytes_per_page * self.num_pages.get(GLOBAL, 0)
        return tables + memory.step_bytes(weight_bytes, self.max_seqs, *lengths)

    def check_fits(self, what: str, length: int, dropped: int = 0) -> None:
        """Raises ``TooLong`` or ``OutOfPages``, naming ``what``, if that length cannot be held."""
        if length <= self.longest_without(dropped):
            return
        if dropped < 0:
            what = f"{what.rstrip(',')}, with room for {-dropped:,} more keys than positions,"
            length, dropped = length - dropped, 0
        memory, positions = self.memory, self.memory.spec.max_positions
        if memory.outruns_positions:
            raise TooLong(
                f"{what} has {length:,} tokens, but max_len is {self.max_len:,}: raise max_len"
            )
        if length > positions or ((self.config.max_len or dropped) and length > self.max_len):
            beyond = f", and {_MORE_POSITIONS} adds more" if length > positions else ""
            raise TooLong(
                f"{what} has {length:,} tokens, but max_len is {self.max_len:,}: shorten it, or "
                f"raise max_len (the model knows {positions:,} positions{beyond})"
            )
        short = "; ".join(
            f"{memory.pages(group, length):,} {group} pages, and the pool has {pages:,}"
            for group, pages in self.num_pages.items()
            if memory.pages(group, length) > pages
        )
        raise OutOfPages(
            f"{what} has {length:,} tokens, so it needs {short}: "
            f"shorten it, or {self.remedy(length)}"
        )

    def remedy(self, length: int) -> str:
        """Returns advice on the settings under which one sequence of ``length`` fits."""
        memory = self.memory
        if any(memory.pages(g, length) > memory.addressable_pages(g) for g in memory.policies):
            return "split the pools over a mesh, since one device cannot address so many pages"
        mebibytes = -(-memory.pool_bytes(memory.pools(1, length, self.chunk_size)) // 2**20)
        setting = f"max_len={length} with kv_memory='{mebibytes}MiB'"
        return f"raise kv_memory or num_pages ({setting} holds it){memory_advice()}"


def ladder(first: int, ratio: int, top: int) -> list[int]:
    """Returns ``first``, ``first * ratio`` and so on while those are below ``top``, and then it."""
    return [first * ratio**i for i in range(top.bit_length()) if first * ratio**i < top] + [top]


def _within(wanted: Sizes, pages: dict[str, int]) -> Sizes:
    """Gives the sizes these pools, and lowers the defaults that the pools could not serve."""
    length, seqs = wanted.max_len, min(wanted.max_seqs, wanted.chunk_size)
    if wanted.config.max_len is None:
        # A prompt that fills the pool and is compressed leaves room for as much again.
        memory = wanted.memory
        length = min(length, (2 if memory.compresses else 1) * memory.capacity(pages))
        if memory.compresses and memory.max_pages(GLOBAL) is None:
            length = min(length, 2 * pages[GLOBAL] * memory.page_size)
    if wanted.config.max_seqs is None:
        seqs = min(seqs, *pages.values())
    return dataclasses.replace(wanted, num_pages=pages, max_len=length, max_seqs=seqs)


def _with_states(wanted: Sizes, pages: dict[str, int]) -> dict[str, int]:
    """Adds any pool of states that ``num_pages`` leaves out, with as many bytes as the others."""
    memory = wanted.memory
    if not memory.spec.states or RECURRENT in pages:
        return pages
    count = max(memory.pool_bytes(pages) // memory.page_bytes[RECURRENT], _FEWEST_STATES)
    return pages | {RECURRENT: min(count, wanted.slots)}


def _default_pages(wanted: Sizes, weight_bytes: int) -> dict[str, int]:
    """Returns pools for a batch, grown for one sequence as long as the machine has room for.

    That sequence needs only a window and a chunk of sliding pages, so it is cheap to add.
    """
    here, memory, chunk = machine.current(), wanted.memory, wanted.chunk_size
    free = free_memory(memory.spec.mesh)

    def allowed(share: float) -> int:
        if here.pools_per_weight_byte is None:
            return int(share * free)
        cap = max(here.pools_per_weight_byte * weight_bytes, LEAST_CPU_POOLS)
        return min(int(share * free), cap)

    every_slot = memory.pools(wanted.max_seqs + wanted.config.max_contexts, wanted.max_len, chunk)
    batch = _split(wanted, min(allowed(here.batch_pool_share), memory.pool_bytes(every_slot)))
    most = allowed(here.asked_pool_share if wanted.config.max_len else here.long_pool_share)

    def grown(length: int) -> dict[str, int]:
        one = memory.pools(1, length, chunk)
        return {g: min(max(batch[g], one[g]), memory.addressable_pages(g)) for g in batch}

    def too_large(length: int) -> bool:
        pools = memory.pool_bytes(pages := grown(length))
        return pools > most or pools + _within(wanted, pages).working_bytes(weight_bytes) > free

    return grown(bisect.bisect_left(range(1, wanted.max_len + 1), True, key=too_large))


def _split(wanted: Sizes, budget: int) -> dict[str, int]:
    """Divides a budget of bytes among the groups. Recurrent states get up to half of it.

    Each context, cached prefix and snapshot has a state, so there is use for many more than rows.
    """
    memory = wanted.memory
    if not memory.spec.states:
        return _split_by_tokens(wanted, budget)
    each, one = memory.page_bytes[RECURRENT], memory.pools(1, wanted.config.max_len or 1, 0)
    least = memory.pool_bytes(dict.fromkeys(one, 1))
    if least > budget:
        raise _too_little(budget, least)
    share = min(
        budget // 2 if memory.spec.groups else budget, budget - memory.pool_bytes(one) + each
    )
    states = min(max(share // each, 1), wanted.slots)
    others = _split_by_tokens(wanted, budget - states * each) if memory.spec.groups else {}
    return others | {RECURRENT: states}


def _too_little(budget: int, least: int) -> ValueError:
    return ValueError(
        f"{format_bytes(budget)} of KV memory is less than one page of each group, which "
        f"takes {format_bytes(least)}: raise kv_memory{memory_advice()}"
    )


def _split_by_tokens(wanted: Sizes, budget: int) -> dict[str, int]:
    """Divides a budget so that the attention groups fill together under a batch of one length."""
    memory, max_len, size = wanted.memory, wanted.max_len, wanted.memory.pool_bytes
    # First, room for one sequence: a whole window, and all of a `max_len` that was asked for.
    least = {g: memory.pages(g, max_len) if memory.max_pages(g) else 1 for g in memory.policies}
    if (
        wanted.config.max_len
        and size(one := {g: memory.pages(g, max_len) for g in least}) <= budget
    ):
        least = one
    if size(least) > budget:
        least = dict.fromkeys(least, 1)
    if size(least) > budget:
        raise _too_little(budget, size(least))

    def at(length: int) -> dict[str, int]:
        pools = memory.pools(wanted.max_seqs, length, wanted.chunk_size)
        return {g: max(pools[g], count) for g, count in least.items()}

    pages = at(bisect.bisect_right(range(1, max_len + 1), budget, key=lambda n: size(at(n))))
    return {
        g: min(n * budget // size(pages), memory.addressable_pages(g)) for g, n in pages.items()
    }
