"""The paged cache: a page table and its pools, as one pytree."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxpaged import validate
from jaxpaged.cache.compression import pure
from jaxpaged.cache.config import CacheConfig, Policies, check_rewritable, pages_by_group
from jaxpaged.cache.creation import empty_cache, freeze_policies
from jaxpaged.cache.groups import RECURRENT
from jaxpaged.cache.pools import KvDtype, resolve_format
from jaxpaged.cache.protocols import Method, SparseAttention, TransformFunction
from jaxpaged.cache.reading import Resident, index_tokens, read_layer
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.status import rowwise
from jaxpaged.cache.storage import Storage
from jaxpaged.cache.table.inspection import describe_table, picture_of, why_unreadable
from jaxpaged.cache.table.invariants import check_table
from jaxpaged.device.dtypes import resolve_dtype
from jaxpaged.device.forks import check_not_forked
from jaxpaged.viz.figure import plot
from jaxpaged.viz.svg import to_svg


class PagedKV(Storage):
    """A paged cache of keys and values for up to ``max_seqs`` sequences, each known by its slot.

    It is a pytree, so it goes through ``jit`` and ``scan``. No method changes or consumes it: each
    returns the next cache. Where a method also returns a ``Status``, that has the shape of the
    slots, which may be one number or an array. Make one with ``create``, and fill it with ``step``.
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
        kv_dtype: KvDtype | None = None,
        dtype: KvDtype | None = None,
        retention: Policies = None,
        sparse: SparseAttention | None = None,
        backend: str = "auto",
        chunk_size: int | None = None,
    ) -> "PagedKV":
        """Returns an empty cache.

        Args:
            spec: The model's ``kv_spec``.
            num_pages: The pages in each pool: one number, or a dict with one for each group.
                A step writes each recurrent state to a new page, so unless the dict says otherwise,
                that group has two for each slot.
            max_seqs: The number of slots.
            max_len: The longest sequence.
            page_size: The tokens in a page.
            kv_dtype: What the pools store, as for ``LLM``. By default it is ``dtype``.
            dtype: That of the model's activations: by default float32 on a CPU, and bfloat16 on a
                GPU. Only the pools follow it, so it may name any of their formats.
            retention: What is kept: one method, or a dict with one for each group.
            sparse: A method that reads few pages once a sequence is past its prompt. See ``step``.
            backend: ``"auto"``, ``"pallas"``, ``"native"``, ``"xla"`` or ``"interpret"``.
            chunk_size: The longest append, which is ``max_len`` by default.
        """
        check_not_forked()
        if not isinstance(spec, KVSpec):
            raise TypeError(f"spec must be a KVSpec, such as model.kv_spec, not {type(spec)}")
        max_seqs = validate.integer("max_seqs", max_seqs)
        max_len = validate.integer("max_len", max_len, most=2**30)
        chunk_size = validate.integer("chunk_size", max_len if chunk_size is None else chunk_size)
        dtype = resolve_dtype(None, backend) if dtype is None else resolve_format(dtype)
        kv_dtype = dtype if kv_dtype is None else kv_dtype
        config = CacheConfig.checked(
            spec, page_size=page_size, kv_dtype=kv_dtype, retention=retention, sparse=sparse
        )
        pages = pages_by_group(spec, num_pages)
        if spec.states:
            pages.setdefault(RECURRENT, 2 * max_seqs)
        kv = empty_cache(
            cls,
            config,
            freeze_policies(config, max_len, chunk_size),
            num_pages=pages,
            max_seqs=max_seqs,
            max_len=max_len,
            chunk_size=chunk_size,
            backend=backend,
        )
        if config.sparse is None:  # Now, since a `scan` that compresses cannot add arrays.
            kv = kv.with_origins()
        return pure.with_compression(kv, config.method) if config.method else kv

    @property
    def lengths(self) -> Annotated[Array, "max_seqs"]:
        """The length of the sequence in each slot."""
        return self.table.lengths

    @property
    def free_pages(self) -> dict[str, Annotated[Array, ""]]:
        """The pages that no sequence holds, by group."""
        return {name: self.table.groups[name].allocator.free for name in self.spec.group_names}

    @property
    def total_pages(self) -> dict[str, int]:
        """The pages in each group's pools."""
        return {name: self.table.groups[name].num_pages for name in self.spec.group_names}

    @property
    def pages(self) -> dict[str, Annotated[Array, "max_seqs"]]:
        """The pages that each sequence holds, shared ones included, by group."""
        return {name: self.table.groups[name].rows.size for name in self.spec.group_names}

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the keys and values that ``read`` gives."""
        return self.pool_format.dtype

    def fork(self, source: ArrayLike, destination: ArrayLike) -> tuple["PagedKV", Array]:
        """Makes each destination slot share its source's pages, copy on write.

        Every source is read before any destination is replaced, so one call reorders a beam.
        """
        table, status = rowwise(self.table.fork, source=source, destination=destination)
        return self.replace(table=table), status

    def truncate(self, slot: ArrayLike, length: ArrayLike) -> tuple["PagedKV", Array]:
        """Keeps the first ``length`` tokens. It is ``NOT_RESIDENT`` if that needs a lost page.

        A recurrent state cannot go back at all, so fork it first where you may want to return.
        """
        table, status = rowwise(self.table.truncate, slot=slot, length=length)
        return self.replace(table=table), status

    def free(self, slot: ArrayLike) -> "PagedKV":
        """Empties each slot. One that does not exist is an error, or is skipped if it is traced."""
        check_not_forked()
        slots = validate.slots(slot, len(self.lengths))
        return self.replace(table=self.table.free(slots))

    def compress(
        self, slots: ArrayLike, policy: Method, *, model: Any = None
    ) -> tuple["PagedKV", Array]:
        """Keeps the tokens that ``policy`` chooses, on pages of their own, and frees the rest.

        A score that reads queries, attention, notes or tallies needs a cache whose ``retention`` is
        that policy. One that reads the output projection needs the ``model``.
        """
        return rowwise(functools.partial(pure.compress, self, policy, model), slots=slots)

    def transform(self, slots: ArrayLike, function: TransformFunction) -> tuple["PagedKV", Array]:
        """Replaces each layer's keys and values by ``function(layer, keys, values)``.

        The arrays are float32 ``[tokens, kv_heads, dim]``, as in ``Context.transform``. Under
        ``jit`` or ``scan`` they are padded with zeros, as ``read`` pads them.
        """
        check_rewritable(self.spec)
        return rowwise(functools.partial(pure.transform, self, function), slots=slots)

    def read(self, slot: ArrayLike, layer: int, by_head: bool | None = None) -> Resident:
        """Returns a layer's resident tokens, padded to a fixed number with zeros at position -1.

        Args:
            slot: The sequence.
            layer: The layer's index in the model.
            by_head: Whether each head gets positions of its own, as a compressed sequence needs.
                By default that follows the sequence, or under ``jit`` the cache's ``retention``.
        """
        check_not_forked()
        layer = self.spec.attention_layer(layer)
        group, [slot] = self.spec.layers[layer].group, validate.slots(slot, len(self.lengths))
        by_head = self._is_compressed(slot) if by_head is None else by_head
        index = index_tokens(self, group, slot, self.table.groups[group].width)
        return read_layer(self, index, layer, by_head)

    def check(self) -> None:
        """Raises ``AssertionError`` if the page table breaks an invariant, and names it."""
        check_table(self.table)

    def plot(self, ax: Any = None) -> Any:
        """Draws the pages with matplotlib, and returns the axes."""
        return plot(picture_of(self.table, self.spec), ax)

    def _is_compressed(self, slot: Any) -> bool:
        packing = self.origins and self.global_group.rows.packing
        if packing is None or self.compression is not None or validate.is_traced((packing, slot)):
            return self.compression is not None
        return bool(np.asarray(packing.length)[slot])

    def _repr_html_(self) -> str | None:
        return None if why_unreadable(self.lengths) else to_svg(picture_of(self.table, self.spec))

    def __repr__(self) -> str:
        return f"PagedKV({describe_table(self.table)}, backend={self.backend!r})"
