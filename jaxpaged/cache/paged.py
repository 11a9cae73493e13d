"""The paged cache: a page table and its pools, as one pytree."""

import copy
import functools
import math
from collections.abc import Hashable, Mapping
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
from jaxpaged.cache.pages import Pool
from jaxpaged.cache.picture import describe_table, picture_of, unreadable
from jaxpaged.cache.rehearsal import check_policy
from jaxpaged.cache.retention import KeepWindow, Retention, releases
from jaxpaged.cache.spec import KVSpec, Rope
from jaxpaged.cache.status import rowwise
from jaxpaged.cache.table import PageTable
from jaxpaged.dtypes import resolve_dtype, resolve_kv_dtype
from jaxpaged.memory import format_bytes, free_memory
from jaxpaged.sharding import devices, replicated, sharding
from jaxpaged.viz.figure import plot
from jaxpaged.viz.svg import to_svg
from pallas_kernels import RopeTable
from pallas_kernels.fp8 import BYTES, FP8, from_pool
from pallas_kernels.guards import check_extent
from pallas_kernels.operands import Backend


class Resident(NamedTuple):
    """One layer's cached tokens, oldest first. Keys are normed and rotated."""

    keys: Annotated[Array, "tokens kv_heads dim"]
    values: Annotated[Array, "tokens kv_heads dim"]
    positions: Annotated[Array, "tokens"]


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
                # A lossy policy's bound already covers all that it lets a step append.
                extra = 0 if policies[name].interval else -(-(chunk_size - 1) // page_size)
                width = min(width, validate.integer("a policy's max_pages", bound) + extra)
            check_extent(f"the {name} page table", (max_seqs, width))
            groups[name] = max_seqs, width, sizes[name], page_size, window, policies[name]
            for index in spec.owners(name):
                heads, dim = spec.pool_heads(index), spec.layers[index].head_dim
                check_extent(f"each {name} pool", (sizes[name], heads, page_size, dim))
                shapes[index] = sizes[name], heads * devices(spec.mesh), page_size, dim
        positions = min(max_len, spec.max_positions)
        for rope in spec.ropes:
            check_extent("the RoPE table", (positions, len(rope.frequencies)))
        pool_bytes = (
            sum(2 * math.prod(x) for x in shapes.values()) * dtype.itemsize // devices(spec.mesh)
        )
        entries = sum(slots * width + pages for slots, width, pages, *_ in groups.values())
        table_bytes = 8 * (entries + positions * sum(len(x.frequencies) for x in spec.ropes))
        if pool_bytes + table_bytes > (free := free_memory(spec.mesh)):
            raise ValueError(
                f"pools of {sizes} pages take {format_bytes(pool_bytes)}, and the page and RoPE "
                f"tables {format_bytes(table_bytes)}, but the device has {format_bytes(free)} "
                "free: ask for fewer pages, less kv_memory or a shorter max_len"
            )
        for name, policy in policies.items():
            if releases(policy, spec.windows[name]):
                check_policy(policy, spec, name, page_size)
        chosen = choose_backend(backend, spec, page_size, dtype)

        table = PageTable(
            jnp.zeros(max_seqs, jnp.int32),
            {name: _create_group(*arguments) for name, arguments in groups.items()},
            page_size,
            max_len,
            chunk_size,
        )
        stored = BYTES if (chosen, dtype) == ("xla", FP8) else dtype
        zeros = functools.partial(jnp.zeros, dtype=stored, device=sharding(spec.mesh, axis=1))
        pools = {i: Pool(zeros(shape), zeros(shape)) for i, shape in shapes.items()}
        ropes = tuple(_rope_table(rope, positions) for rope in spec.ropes)
        table, ropes = replicated((table, ropes), spec.mesh)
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
        slots = validate.slots(slot, len(self.lengths))
        return self.replace(table=self.table.free(slots))

    def read(self, slot: ArrayLike, layer: int) -> Resident:
        """A layer's resident tokens, padded to a fixed number with zeros at position -1."""
        layer = validate.integer("layer", layer, least=0, most=len(self.spec.layers) - 1)
        spec, [index] = self.spec.layers[layer], validate.slots(slot, len(self.lengths))
        pool = self.pools[layer if spec.donor is None else spec.donor]
        return _read(
            self.table.groups[spec.group], pool, self.lengths, index, self.spec.copies(layer)
        )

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
        if not isinstance(policy, Hashable):
            raise TypeError(f"{type(policy).__name__} needs a hash: use @dataclass(frozen=True)")
        if policy.interval is not None:
            validate.integer("a policy's interval", policy.interval)
    # Compiled steps are looked up by policy, so a later change to the caller's must not reach it.
    return {group: copy.copy(policy) for group, policy in policies.items()}


def _by_group(spec: KVSpec, name: str, value: Any, default: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(spec.windows, value)
    missing = default is None and spec.windows.keys() - value.keys()
    if missing or value.keys() - {"sliding", "global"}:
        raise ValueError(f"{name} names {list(value)}, but the groups are {list(spec.windows)}")
    return {group: value.get(group, default) for group in spec.windows}


@functools.partial(jax.jit, static_argnums=4)
def _read(group: Group, pool: Pool, lengths: Array, slot: Array, copies: int) -> Resident:
    row = group.get(slot)
    resident = jnp.arange(group.width) < row.size
    starts = jnp.where(resident, row.logical, 0) * group.page_size
    positions = starts[:, None] + jnp.arange(group.page_size)
    filled = (resident[:, None] & (positions < lengths[slot])).ravel()

    def tokens(x: Array) -> Array:
        x = from_pool(x.at[row.pages].get(mode="clip"))[:, ::copies].swapaxes(1, 2)
        x = x.reshape(len(filled), *x.shape[2:])
        return jnp.where(filled[:, None, None], x, jnp.zeros_like(x))

    return Resident(
        tokens(pool.keys), tokens(pool.values), jnp.where(filled, positions.ravel(), -1)
    )


_create_group = jax.jit(Group.create, static_argnums=range(6))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rope_table(rope: Rope, positions: int) -> RopeTable:
    angles = jnp.arange(positions, dtype=jnp.float32)[:, None] * jnp.array(rope.frequencies)
    return RopeTable(jnp.cos(angles) * rope.magnitude, jnp.sin(angles) * rope.magnitude)
