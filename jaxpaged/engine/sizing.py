"""Turns ``LLM``'s arguments and the machine's memory into the sizes of pools and steps."""

import bisect
import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from jaxpaged import validate
from jaxpaged.cache.paged import pages_by_group, policies_by_group
from jaxpaged.cache.retention import Retention, releases
from jaxpaged.cache.spec import KVSpec
from jaxpaged.errors import OutOfPages
from jaxpaged.memory import format_bytes, free_memory
from pallas_kernels.guards import MAX_ELEMENTS


@dataclasses.dataclass(frozen=True)
class Needs:
    """How many pages and bytes sequences take in each group."""

    spec: KVSpec
    page_size: int
    dtype: np.dtype
    policies: dict[str, Retention]

    @property
    def releases(self) -> bool:
        return any(releases(x, self.spec.windows[group]) for group, x in self.policies.items())

    @property
    def intervals(self) -> list[int]:
        return [policy.interval for policy in self.policies.values() if policy.interval]

    def keeps_everything(self, group: str) -> bool:
        return self.bound(group) is None and self.policies[group].interval is None

    def bound(self, group: str) -> int | None:
        return self.policies[group].max_pages(self.spec.windows[group], self.page_size)

    def pages(self, group: str, length: int) -> int:
        """The fewest pages in which one sequence can reach ``length``."""
        whole = -(-length // self.page_size)
        return min(whole, self.bound(group) or whole)

    def pools(self, seqs: int, length: int, chunk_size: int) -> dict[str, int]:
        """Pages for ``seqs`` sequences of ``length``, one of which is taking in a chunk."""
        whole, chunk = -(-length // self.page_size), -(-chunk_size // self.page_size)
        return {g: min(seqs * self.pages(g, length) + chunk, seqs * whole) for g in self.policies}

    def most_pages(self, group: str) -> int:
        """As many as int32 offsets can reach."""
        spec = self.spec
        widest = max(spec.pool_heads(i) * spec.layers[i].head_dim for i in spec.owners(group))
        return MAX_ELEMENTS // (widest * self.page_size)

    def page_bytes(self, group: str) -> int:
        return self.spec.token_size(group) * self.page_size * self.dtype.itemsize

    def bytes(self, pages: Mapping[str, int]) -> int:
        return sum(count * self.page_bytes(group) for group, count in pages.items())


@dataclasses.dataclass(frozen=True)
class Sizes:
    needs: Needs
    num_pages: dict[str, int]
    max_len: int
    asked_max_len: bool
    max_seqs: int
    max_contexts: int
    chunk_size: int

    @property
    def longest(self) -> int:
        """The longest sequence that both ``max_len`` and the pools allow."""
        return min(self.max_len, _capacity(self.needs, self.num_pages))

    def check_fits(self, what: str, length: int) -> None:
        if length <= self.longest:
            return
        if length > self.max_len and (self.asked_max_len or length > self.needs.spec.max_positions):
            raise ValueError(
                f"{what} has {length:,} tokens, but max_len is {self.max_len:,}: shorten it, or "
                f"raise max_len (the model knows {self.needs.spec.max_positions:,} positions)"
            )
        short = "; ".join(
            f"{self.needs.pages(group, length):,} {group} pages, and the pool has {pages:,}"
            for group, pages in self.num_pages.items()
            if self.needs.pages(group, length) > pages
        )
        raise OutOfPages(
            f"{what} has {length:,} tokens, so it needs {short}: "
            "shorten it, or raise kv_memory or num_pages"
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
    retention: Retention | Mapping[str, Retention] | None,
) -> Sizes:
    on_cpu = jax.default_backend() == "cpu"
    policies = policies_by_group(spec, retention)
    needs = Needs(spec, validate.integer("page_size", page_size), kv_dtype, policies)
    length = spec.max_positions if max_len is None else validate.integer("max_len", max_len)
    if length > spec.max_positions:
        raise ValueError(
            f"max_len is {length:,}, but the model knows {spec.max_positions:,} positions: lower "
            "it, or pass overrides={'max_position_embeddings': ...}"
        )
    seqs = (64 if on_cpu else 256) if max_seqs is None else validate.integer("max_seqs", max_seqs)
    chunk = default_chunk_size() if chunk_size is None else chunk_size
    chunk = validate.integer("chunk_size", chunk, most=2**20)
    contexts = validate.integer("max_contexts", max_contexts, least=0, most=2**20)

    if num_pages is not None and kv_memory is not None:
        raise ValueError("kv_memory and num_pages both size the pools: give only one")
    if num_pages is not None:
        pages = pages_by_group(spec, num_pages)
    else:
        if kv_memory is None:
            memory = min(
                free_memory(spec.mesh) // 4,
                needs.bytes(needs.pools(seqs + contexts, length, chunk)),
            )
            # A CPU fills its pools with zeros at about a second a gigabyte.
            memory = min(memory, max(2 * weight_bytes, 2**28)) if on_cpu else memory
        else:
            memory = kv_memory
        pages = _split(needs, memory, seqs, length, chunk, max_len is not None)

    reachable = min(length, _capacity(needs, pages))
    for group, count in pages.items():
        if needs.bound(group) and count < (least := needs.pages(group, reachable)):
            raise ValueError(
                f"one sequence needs up to {least:,} {group} pages, but the pool has {count:,}: "
                "raise kv_memory or num_pages, or lower max_len"
            )
    seqs = min(seqs, chunk, *(pages.values() if max_seqs is None else ()))
    asked = max_len is not None
    return Sizes(needs, pages, length if asked else reachable, asked, seqs, contexts, chunk)


def default_chunk_size() -> int:
    return 512 if jax.default_backend() == "cpu" else 2048


def _capacity(needs: Needs, pages: Mapping[str, int]) -> int:
    """The longest sequence that the groups which keep everything can hold."""
    full = [count * needs.page_size for g, count in pages.items() if needs.keeps_everything(g)]
    return min(full, default=validate.INT32_MAX)


def _split(
    needs: Needs, memory: int, seqs: int, max_len: int, chunk: int, promised: bool
) -> dict[str, int]:
    """Divides memory so that the groups fill together under ``seqs`` sequences of one length."""
    # First, room for one sequence: a whole window, and all of a `max_len` that was asked for.
    least = {g: needs.pages(g, max_len) if needs.bound(g) else 1 for g in needs.policies}
    if promised and needs.bytes(one := needs.pools(1, max_len, 0)) <= memory:
        least = one
    if needs.bytes(least) > memory:
        least = dict.fromkeys(least, 1)
    if needs.bytes(least) > memory:
        raise ValueError(
            f"{format_bytes(memory)} of KV memory is less than one page of each group, which "
            f"takes {format_bytes(needs.bytes(least))}: raise kv_memory"
        )

    def at(length: int) -> dict[str, int]:
        return {g: max(count, least[g]) for g, count in needs.pools(seqs, length, chunk).items()}

    pages = at(bisect.bisect_right(range(1, max_len + 1), memory, key=lambda n: needs.bytes(at(n))))
    used = needs.bytes(pages)
    return {g: min(count * memory // used, needs.most_pages(g)) for g, count in pages.items()}
