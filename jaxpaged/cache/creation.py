"""Makes the arrays of an empty cache, once they are known to fit."""

import functools
import math
from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxpaged.cache.backend import choose_backend
from jaxpaged.cache.retention.exact import KeepWindow, Retention
from jaxpaged.cache.retention.frozen import frozen
from jaxpaged.cache.retention.pages import Pool
from jaxpaged.cache.spec import KVSpec, Rope
from jaxpaged.cache.storage import Storage
from jaxpaged.cache.table.group import Group
from jaxpaged.cache.table.page_table import PageTable
from jaxpaged.device.memory import format_bytes, free_memory, memory_advice
from jaxpaged.device.sharding import devices, replicated, sharding
from jaxpaged.methods.top_tokens import Compressed, top_tokens_in
from pallas_kernels import RopeTable
from pallas_kernels.formats.fp8 import BYTES, FP8
from pallas_kernels.guards import check_extent
from pallas_kernels.operands import MOSAIC

KV = TypeVar("KV", bound=Storage)


def empty_cache(
    cls: type[KV],
    spec: KVSpec,
    *,
    num_pages: Mapping[str, int],
    policies: Mapping[str, Retention],
    max_seqs: int,
    max_len: int,
    page_size: int,
    chunk_size: int,
    dtype: np.dtype,
    backend: str,
    rows: Mapping[str, tuple[int, Retention]] | None = None,
) -> KV:
    """``rows`` is what ``row_layouts`` gave, if an earlier cache's policies are to be kept."""
    groups, shapes = {}, {}
    rows = rows or row_layouts(spec, policies, page_size, max_len, chunk_size)
    for name, window in spec.windows.items():
        width, policy = rows[name]
        check_extent(f"the {name} page table", (max_seqs, width))
        groups[name] = max_seqs, width, num_pages[name], page_size, window, policy
        for index in spec.owners(name):
            heads, dim = spec.pool_heads(index), spec.layers[index].head_dim
            check_extent(f"each {name} pool", (num_pages[name], heads, page_size, dim))
            shapes[index] = num_pages[name], heads * devices(spec.mesh), page_size, dim
    positions = rope_positions(spec, policies, max_len)
    for rope, count in positions.items():
        check_extent("the RoPE table", (count, len(rope.frequencies)))
    elements = sum(2 * math.prod(x) for x in shapes.values()) // devices(spec.mesh)
    entries = sum(slots * width + pages for slots, width, pages, *_ in groups.values())
    pool_bytes, tables = elements * dtype.itemsize, table_bytes(entries, positions)
    if pool_bytes + tables > (free := free_memory(spec.mesh)):
        raise ValueError(
            f"pools of {num_pages} pages take {format_bytes(pool_bytes)}, and the page and RoPE "
            f"tables {format_bytes(tables)}, but the device has {format_bytes(free)} "
            f"free: lower num_pages, kv_memory or max_len{memory_advice()}"
        )
    chosen = choose_backend(backend, spec, page_size, dtype)

    table = PageTable(
        jnp.zeros(max_seqs, jnp.int32),
        {name: _create_group(*arguments) for name, arguments in groups.items()},
        page_size,
        max_len,
        chunk_size,
    )
    stored = BYTES if dtype == FP8 and chosen not in MOSAIC else dtype
    zeros = functools.partial(jnp.zeros, dtype=stored, device=sharding(spec.mesh, axis=1))
    pools = {i: Pool(zeros(shape), zeros(shape)) for i, shape in shapes.items()}
    ropes = tuple(_rope_table(*item) for item in positions.items())
    table, ropes = replicated((table, ropes), spec.mesh)
    return cls(table, pools, ropes, spec, chosen)


def row_layouts(
    spec: KVSpec, policies: Mapping[str, Retention], page_size: int, max_len: int, chunk_size: int
) -> dict[str, tuple[int, Retention]]:
    """By group, the width of a row and the policy that the table runs, as that is now."""
    layouts = {}
    for name, window in spec.windows.items():
        width = row_width(policy := policies[name], window, page_size, max_len, chunk_size)
        if isinstance(policy, Compressed):  # The table keeps every page, so all share its programs.
            policy = KeepWindow()
        layouts[name] = width, frozen(policy, spec, name, page_size, width)
    return layouts


def row_width(
    policy: Retention, window: int | None, page_size: int, max_len: int, chunk_size: int
) -> int:
    """The most pages that one sequence holds in a group, even in the middle of a step."""
    whole = -(-max_len // page_size)
    if (bound := policy.max_pages(window, page_size)) is None:
        return whole
    # A lossy policy's bound already covers all that it lets a step append.
    is_lossy = policy.interval or isinstance(policy, Compressed)
    return min(whole, int(bound) + (0 if is_lossy else -(-(chunk_size - 1) // page_size)))


def outruns_positions(spec: KVSpec, policies: Mapping[str, Retention]) -> bool:
    """Whether keys are moved so often that no query is ever too far from one for the model."""
    policy = top_tokens_in(policies)
    if policy is None or not policy.rerotate or policy.period is None:
        return False
    return policy.most_kept(spec) + policy.period <= spec.max_positions


def rope_positions(
    spec: KVSpec, policies: Mapping[str, Retention], max_len: int
) -> dict[Rope, int]:
    """The length of each table. Sliding layers never move keys, but only distances matter."""
    sliding = {x.rope for x in spec.layers if x.window} if outruns_positions(spec, policies) else ()
    known = min(max_len, spec.max_positions)
    return {rope: max_len if rope in sliding else known for rope in spec.ropes}


def table_bytes(entries: int, positions: Mapping[Rope, int]) -> int:
    """Of page tables and allocators with that many entries in all, and of the RoPE tables."""
    return 8 * (entries + sum(count * len(rope.frequencies) for rope, count in positions.items()))


_create_group = jax.jit(Group.create, static_argnums=range(6))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rope_table(rope: Rope, positions: int) -> RopeTable:
    angles = jnp.arange(positions, dtype=jnp.float32)[:, None] * jnp.array(rope.frequencies)
    return RopeTable(jnp.cos(angles) * rope.magnitude, jnp.sin(angles) * rope.magnitude)
