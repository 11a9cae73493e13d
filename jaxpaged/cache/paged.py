"""The paged cache: a page table and its pools, as one pytree."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxpaged import validate
from jaxpaged.cache import reading
from jaxpaged.cache.compression import pure
from jaxpaged.cache.compression.transform import Transform
from jaxpaged.cache.config import Policies, pages_by_group, policies_by_group
from jaxpaged.cache.creation import empty_cache
from jaxpaged.cache.reading import Resident
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.status import rowwise
from jaxpaged.cache.storage import Storage
from jaxpaged.cache.table.inspection import describe_table, picture_of, unreadable
from jaxpaged.cache.table.invariants import check_table
from jaxpaged.device.dtypes import resolve_dtype, resolve_kv_dtype
from jaxpaged.device.forks import check_not_forked
from jaxpaged.methods.top_tokens import TopTokens, top_tokens_in
from jaxpaged.viz.figure import plot
from jaxpaged.viz.svg import to_svg
from pallas_kernels.formats.fp8 import BYTES, FP8


class PagedKV(Storage):
    """Keys and values of up to ``max_seqs`` sequences, each known by its slot.

    No method changes or consumes a cache: each returns the next one.
    """

    @classmethod
    def create(
        cls,
        spec: KVSpec,
        *,
        num_pages: int | Mapping[str, int],
        max_seqs: int,
        max_len: int,
        page_size: int = 16,
        dtype: DTypeLike | None = None,
        retention: Policies = None,
        backend: str = "auto",
        chunk_size: int | None = None,
    ) -> "PagedKV":
        """An empty cache. ``num_pages`` and ``retention`` are one value, or one for each group.

        ``chunk_size`` is the longest append, and ``max_len`` if left out.
        """
        check_not_forked()
        if not isinstance(spec, KVSpec):
            raise TypeError(f"spec must be a KVSpec, such as model.kv_spec, not {type(spec)}")
        max_seqs = validate.integer("max_seqs", max_seqs)
        max_len = validate.integer("max_len", max_len, most=2**30)
        page_size = validate.integer("page_size", page_size)
        chunk_size = validate.integer("chunk_size", max_len if chunk_size is None else chunk_size)
        dtype = resolve_kv_dtype(resolve_dtype(None, backend) if dtype is None else dtype)
        sizes = pages_by_group(spec, num_pages)
        policies = policies_by_group(spec, retention, page_size)
        kv = empty_cache(
            cls,
            spec,
            num_pages=sizes,
            policies=policies,
            max_seqs=max_seqs,
            max_len=max_len,
            page_size=page_size,
            chunk_size=chunk_size,
            dtype=dtype,
            backend=backend,
        ).with_places()  # Now, since a `scan` that compresses cannot change what a cache holds.
        top_tokens = top_tokens_in(policies)
        return kv if top_tokens is None else pure.serving(kv, top_tokens)

    @property
    def lengths(self) -> Annotated[Array, "max_seqs"]:
        return self.table.lengths

    @property
    def free_pages(self) -> dict[str, Annotated[Array, ""]]:
        return {name: self.table.groups[name].allocator.free for name in self.spec.windows}

    @property
    def total_pages(self) -> dict[str, int]:
        return {name: len(self.table.groups[name].allocator.refs) for name in self.spec.windows}

    @property
    def pages(self) -> dict[str, Annotated[Array, "max_seqs"]]:
        """How many pages each sequence holds, shared ones included."""
        return {name: self.table.groups[name].held.size for name in self.spec.windows}

    @property
    def dtype(self) -> np.dtype:
        stored = next(iter(self.pools.values())).keys.dtype
        return FP8 if stored == BYTES else stored

    def fork(self, source: ArrayLike, destination: ArrayLike) -> tuple["PagedKV", Array]:
        """Makes each destination share its source's pages, copy on write.

        Every source is read before any destination is replaced, so one call reorders a beam.
        """
        table, status = rowwise(self.table.fork, source=source, destination=destination)
        return self.replace(table=table), status

    def truncate(self, slot: ArrayLike, length: ArrayLike) -> tuple["PagedKV", Array]:
        """Keeps the first ``length`` tokens, unless that needs a released page."""
        table, status = rowwise(self.table.truncate, slot=slot, length=length)
        return self.replace(table=table), status

    def free(self, slot: ArrayLike) -> "PagedKV":
        """Empties each slot. One that does not exist is an error, or is skipped if it is traced."""
        check_not_forked()
        slots = validate.slots(slot, len(self.lengths))
        return self.replace(table=self.table.free(slots))

    def compress(self, slots: ArrayLike, policy: TopTokens) -> tuple["PagedKV", Array]:
        """Keeps each sequence's best tokens, on pages of its own, and frees the rest."""
        return rowwise(functools.partial(pure.compress, self, policy), slots=slots)

    def transform(self, slots: ArrayLike, function: Transform) -> tuple["PagedKV", Array]:
        """Replaces each layer's keys and values, as ``read`` pads them, by a function of them."""
        return rowwise(functools.partial(pure.transform_slots, self, function), slots=slots)

    def read(self, slot: ArrayLike, layer: int, by_head: bool | None = None) -> Resident:
        """A layer's resident tokens, padded to a fixed number with zeros at position -1.

        Positions are ``by_head`` for a compressed sequence, and else those of the first head.
        Under ``jit`` only a cache's ``retention`` tells that it is one, so say it for any other.
        """
        check_not_forked()
        layer = validate.integer("layer", layer, least=0, most=len(self.spec.layers) - 1)
        group, [index] = self.spec.layers[layer].group, validate.slots(slot, len(self.lengths))
        by_head = self._is_compressed(index) if by_head is None else by_head
        listing = reading.list_group(self, group, index, self.table.groups[group].width)
        return reading.read(self, listing, layer, by_head)

    def _is_compressed(self, slot: Any) -> bool:
        packing = self.places and self.global_group.held.packing
        if packing is None or self.top_tokens is not None or validate.is_traced((packing, slot)):
            return self.top_tokens is not None
        return bool(np.asarray(packing.length)[slot])

    def check(self) -> None:
        """Raises ``AssertionError`` naming the first broken invariant. Not under ``jit``."""
        check_table(self.table)

    def plot(self, ax: Any = None) -> Any:
        """Draws the pages with matplotlib, and returns the axes. Not under ``jit``."""
        return plot(picture_of(self.table), ax)

    def _repr_html_(self) -> str | None:
        return None if unreadable(self.lengths) else to_svg(picture_of(self.table))

    def __repr__(self) -> str:
        return f"PagedKV({describe_table(self.table)}, backend={self.backend!r})"
