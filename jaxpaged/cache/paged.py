"""The paged cache: a page table and its pools, as one pytree."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxpaged import validate
from jaxpaged.cache.backend import choose_backend
from jaxpaged.cache.group import Group
from jaxpaged.cache.invariants import check_table
from jaxpaged.cache.retention import KeepWindow, Retention
from jaxpaged.cache.spec import KVSpec, Rope
from jaxpaged.cache.status import rowwise
from jaxpaged.cache.table import PageTable
from jaxpaged.dtypes import resolve_dtype, resolve_kv_dtype
from pallas_kernels import RopeTable
from pallas_kernels.guards import check_extent
from pallas_kernels.operands import Backend


class Pool(NamedTuple):
    keys: Annotated[Array, "pages kv_heads page_size dim"]
    values: Annotated[Array, "pages kv_heads page_size dim"]


class PagedKV(struct.PyTreeNode):
    """Keys and values of up to ``max_seqs`` sequences, each known by its slot.

    No method changes or consumes a cache: each returns the next one.
    """

    table: PageTable
    pools: dict[int, Pool]  # By layer. Separate arrays, so that each is updated in place.
    ropes: tuple[RopeTable, ...]  # One for each of `spec.ropes`.
    spec: KVSpec = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)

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
        retention: Retention | Mapping[str, Retention] | None = None,
        backend: str = "auto",
        chunk_size: int | None = None,
    ) -> "PagedKV":
        """An empty cache. ``num_pages`` and ``retention`` are one value, or one for each group.

        ``chunk_size`` is the longest append, and ``max_len`` if left out.
        """
        if not isinstance(spec, KVSpec):
            raise TypeError(f"spec must be a KVSpec, such as model.kv_spec, not {type(spec)}")
        max_seqs = validate.integer("max_seqs", max_seqs)
        max_len = validate.integer("max_len", max_len, most=2**30)
        page_size = validate.integer("page_size", page_size)
        chunk_size = validate.integer("chunk_size", max_len if chunk_size is None else chunk_size)
        dtype = resolve_kv_dtype(resolve_dtype(None, backend) if dtype is None else dtype)
        sizes = pages_by_group(spec, num_pages)
        policies = policies_by_group(spec, retention)

        groups, shapes = {}, {}
        for name, window in spec.windows.items():
            width = -(-max_len // page_size)
            if (bound := policies[name].max_pages(window, page_size)) is not None:
                width = min(width, bound + -(-(chunk_size - 1) // page_size))
            check_extent(f"the {name} page table", (max_seqs, width))
            groups[name] = max_seqs, width, sizes[name], page_size, window, policies[name]
            for index in spec.owners(name):
                layer = spec.layers[index]
                shapes[index] = sizes[name], layer.kv_heads, page_size, layer.head_dim
                check_extent(f"each {name} pool", shapes[index])
        positions = min(max_len, spec.max_positions)
        for rope in spec.ropes:
            check_extent("the RoPE table", (positions, len(rope.frequencies)))
        chosen = choose_backend(backend, spec, page_size, dtype)

        table = PageTable(
            jnp.zeros(max_seqs, jnp.int32),
            {name: _create_group(*arguments) for name, arguments in groups.items()},
            page_size,
            max_len,
            chunk_size,
        )
        pools = {i: Pool(jnp.zeros(x, dtype), jnp.zeros(x, dtype)) for i, x in shapes.items()}
        ropes = tuple(_rope_table(rope, positions) for rope in spec.ropes)
        return cls(table, pools, ropes, spec, chosen)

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
        return next(iter(self.pools.values())).keys.dtype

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
        slots = validate.slots(slot, len(self.lengths))
        return self.replace(table=self.table.free(slots))

    def check(self) -> None:
        """Raises ``AssertionError`` naming the first broken invariant. Not under ``jit``."""
        check_table(self.table)


def pages_by_group(spec: KVSpec, num_pages: int | Mapping[str, int]) -> dict[str, int]:
    sizes = _by_group(spec, "num_pages", num_pages, None)
    return {name: validate.integer(f"num_pages[{name!r}]", size) for name, size in sizes.items()}


def policies_by_group(
    spec: KVSpec, retention: Retention | Mapping[str, Retention] | None
) -> dict[str, Retention]:
    default = KeepWindow()
    policies = _by_group(spec, "retention", default if retention is None else retention, default)
    for policy in policies.values():
        if not isinstance(policy, Retention):
            raise TypeError(f"retention must be a policy, such as KeepAll(), not {policy!r}")
    return policies


def _by_group(spec: KVSpec, name: str, value: Any, default: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(spec.windows, value)
    missing = default is None and spec.windows.keys() - value.keys()
    if missing or value.keys() - {"sliding", "global"}:
        raise ValueError(f"{name} names {list(value)}, but the groups are {list(spec.windows)}")
    return {group: value.get(group, default) for group in spec.windows}


_create_group = jax.jit(Group.create, static_argnums=range(6))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rope_table(rope: Rope, positions: int) -> RopeTable:
    angles = jnp.arange(positions, dtype=jnp.float32)[:, None] * jnp.array(rope.frequencies)
    return RopeTable(jnp.cos(angles) * rope.magnitude, jnp.sin(angles) * rope.magnitude)
