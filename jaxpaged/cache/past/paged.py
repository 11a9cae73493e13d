"""Works out on the host which pages a past takes, and rounds it as they will."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpaged.cache.config import CacheConfig
from jaxpaged.cache.groups import GLOBAL, RECURRENT
from jaxpaged.cache.past.checks import by_head
from jaxpaged.cache.past.value import Past
from jaxpaged.cache.protocols import Pool, PoolFormat
from jaxpaged.cache.storage import States
from jaxpaged.cache.table.group import TableRows
from jaxpaged.cache.table.host_rows import only_pages, packed_row
from jaxpaged.device.sharding import to_host
from jaxpaged.validate import INT32_MAX

BLOCK = 512  # Tokens that are rounded or written at once, so that one program serves every past.

ByRank = Annotated[np.ndarray, "ranks kv_heads"]


class PagedLayer(NamedTuple):
    """A layer's tokens, in the order in which its heads hold them. Empty slots are as in a past."""

    stored: Pool  # With arrays `[ranks, kv_heads, ...]`.
    bias: ByRank
    positions: ByRank
    rotations: ByRank


@dataclasses.dataclass(frozen=True, eq=False)
class PagedPast:
    """A copy of a past on the host, from which its pages can be written whenever they are lost."""

    length: int
    rope_offset: int
    rows: dict[str, TableRows]  # By group, with made-up page ids.
    layers: dict[int, PagedLayer]
    states: States
    has_bias: bool  # Whether its pages need one, which they also do to hide a gap in a window.
    is_by_head: bool  # Whether each head has positions of its own.
    dropped: int  # These two are as in an `Edit`.
    shortened: int
    surplus: int  # The room, in tokens, that a head with more keys than positions takes for them.

    @property
    def is_packed(self) -> bool:
        return GLOBAL in self.rows and self.rows[GLOBAL].packing is not None

    @property
    def repeats_positions(self) -> bool:
        """Whether a head has two keys at one position, which no mask can tell apart."""
        by_layer = (layer.positions for layer in self.layers.values())
        return any(((x[1:] == x[:-1]) & (x[1:] >= 0)).any() for x in by_layer)


def page_past(
    past: Past, stored: Mapping[int, Pool], config: CacheConfig, fresh: Mapping[str, TableRows]
) -> PagedPast:
    """Lays out a checked past with its ``stored`` vectors, given the ``fresh`` rows of its length.

    Global layers are packed as a compression packs them, unless they have whole pages at their own
    positions. Other layers go by position, since their masks do.
    """
    past, spec, page_size = jax.tree.map(to_host, past), config.spec, config.page_size
    length, rows, layers, has_gaps = int(past.length), {}, dict[int, PagedLayer](), False
    for group, usual in fresh.items():
        if group == RECURRENT:
            rows[group] = usual
            continue
        positions = {i: _filled_positions(past, i) for i in spec.owners(group)}
        row = _row_by_position(config, group, length, positions, usual._replace(packing=None))
        slots = {i: _slots_by_position(x, row, length, page_size) for i, x in positions.items()}
        if group == GLOBAL and (_has_moved(past) or not _is_whole(slots, positions)):
            _check_may_pack(config)
            slots = {i: _slots_in_order(x) for i, x in positions.items()}
            kept = np.zeros(spec.compressed_shape, np.int32)
            for nth, own in enumerate(slots.values()):
                kept[nth, : own.shape[1]] = (own >= 0).sum(axis=0)
            row = packed_row(spec, page_size, usual, kept, length, length, int(past.rope_offset))
        else:
            _check_one_key_a_position(slots, positions, row, page_size)
            has_gaps |= any((x < 0).any() for x in slots.values())
        rows[group] = row._replace(floor=cast(Any, np.int32(length)))
        layers |= {i: _paged_layer(past, i, x, stored[i]) for i, x in slots.items()}

    whole = -(-length // page_size)
    longest = max((len(layers[i].bias) for i in spec.owners(GLOBAL)), default=length)
    is_packed = GLOBAL in rows and rows[GLOBAL].packing is not None
    pages = int(rows[GLOBAL].size) if is_packed else whole
    # The row must be wide enough for its longest head, and RoPE's table for its next token.
    excess = max(longest - length, -int(past.rope_offset), 0)
    return PagedPast(
        length=length,
        rope_offset=int(past.rope_offset),
        rows=rows,
        layers=layers,
        states=jax.tree.map(np.array, past.states),
        has_bias=has_gaps or any(x.bias[x.positions >= 0].any() for x in layers.values()),
        is_by_head=is_packed
        or any(x.ndim == 2 for x in past.positions.values())
        or any((x.positions != x.positions[:, :1]).any() for x in layers.values()),
        dropped=max(whole - pages, 0) * page_size,
        shortened=max(length - longest, 0) if is_packed else 0,
        surplus=-(-excess // page_size) * page_size,
    )


def _check_may_pack(config: CacheConfig) -> None:
    policy = config.policies[GLOBAL]
    if method := config.sparse or (policy.interval and policy):
        raise ValueError(
            f"this LLM's {type(method).__name__} works on whole pages, but the past's global "
            "layers lack some tokens of their pages, or have repeated or moved them: serve it "
            "from an LLM without that method"
        )


def _filled_positions(past: Past, layer: int) -> Annotated[np.ndarray, "tokens kv_heads"]:
    return np.where(
        past.bias[layer] > -np.inf, by_head(past.positions[layer], past.bias[layer]), -1
    )


def _has_moved(past: Past) -> bool:
    """Returns whether any key, or the next one, is rotated to another position than its own."""

    def differs(layer: int) -> bool:
        positions = _filled_positions(past, layer)
        return ((by_head(past.rotations[layer], positions) != positions) & (positions >= 0)).any()

    return bool(past.rope_offset) or any(map(differs, past.rotations))


def _row_by_position(
    config: CacheConfig, group: str, length: int, positions: dict[int, np.ndarray], fresh: TableRows
) -> TableRows:
    """Returns the pages that have a token or that the next query needs, of those that it keeps."""
    page_size, whole = config.page_size, -(-length // config.page_size)
    wanted = np.zeros(whole, bool)
    for own in positions.values():
        wanted[own[own >= 0] // page_size] = True
    if config.policies[group].interval is not None:  # It decides at its next interval.
        wanted[-1] = True
        logical: Any = np.flatnonzero(wanted).astype(np.int32)
        return only_pages(fresh, logical)
    wanted[config.spec.groups[group].first_visible(np.int32(length)) // page_size :] = True
    # Under a retention that compresses, a fresh run's global pages are more than its row lists.
    kept = np.arange(whole) if group == GLOBAL else np.asarray(fresh.logical[: fresh.size])
    return only_pages(fresh, kept[wanted[kept]])


def _slots_by_position(
    positions: np.ndarray, row: TableRows, length: int, page_size: int
) -> ByRank:
    """Returns the slot that goes to each offset of a row's pages, or -1 for a gap."""
    logical, count = np.asarray(row.logical[: row.size]), int(row.size) * page_size
    slots = np.full((max(count - -length % page_size, 0), positions.shape[1]), -1)
    slot, head = np.nonzero(np.isin(positions // page_size, logical))
    page, offset = np.divmod(positions[slot, head], page_size)
    slots[np.searchsorted(logical, page) * page_size + offset, head] = slot
    return slots


def _slots_in_order(positions: np.ndarray) -> ByRank:
    """Returns each head's filled slots, oldest first, and then -1."""
    filled = positions >= 0
    order = np.argsort(np.where(filled, positions, INT32_MAX), axis=0, kind="stable")
    return np.where(np.take_along_axis(filled, order, 0), order, -1)[: filled.sum(axis=0).max()]


def _is_whole(slots: dict[int, np.ndarray], positions: dict[int, np.ndarray]) -> bool:
    """Returns whether laying tokens out by position leaves no gap, and leaves none of them out."""
    return all((x >= 0).all() and x.size == (positions[i] >= 0).sum() for i, x in slots.items())


def _check_one_key_a_position(
    slots: dict[int, np.ndarray], positions: dict[int, np.ndarray], row: TableRows, page_size: int
) -> None:
    for layer, own in slots.items():
        if (own >= 0).sum() < np.isin(positions[layer] // page_size, row.logical[: row.size]).sum():
            raise ValueError(
                f"past.positions[{layer}] gives two keys of one head the same position, but a "
                "sliding layer's pages hold one key for each: move one, or merge them with a bias"
            )


def _paged_layer(past: Past, layer: int, slots: np.ndarray, stored: Pool) -> PagedLayer:
    """Puts a layer's arrays in the order of ``slots``. Its ``stored`` vectors are ours already."""
    bias = past.bias[layer]
    is_in_order = len(slots) == len(bias) and (slots == np.arange(len(slots))[:, None]).all()

    def take(by_slot: Any, empty: float = 0) -> np.ndarray:
        if is_in_order:
            return np.array(by_slot)
        rank, head = np.nonzero(slots >= 0)
        taken = np.full((*slots.shape, *by_slot.shape[2:]), empty, by_slot.dtype)
        taken[rank, head] = by_slot[slots[rank, head], head]
        return taken

    return PagedLayer(
        stored=stored if is_in_order else jax.tree.map(take, stored),
        bias=take(bias, -np.inf),
        positions=take(by_head(past.positions[layer], bias), -1),
        rotations=take(by_head(past.rotations.get(layer, past.positions[layer]), bias), -1),
    )


def encode_past(past: Past, pool_format: PoolFormat) -> dict[int, Pool]:
    """Returns a copy of each layer's keys and values on the host, as the pages will hold them."""

    def encoded(layer: int) -> list[tuple[Pool, Array]]:
        keys, values = to_host(past.keys[layer]), to_host(past.values_of(layer))
        firsts = range(0, max(len(keys), 1), BLOCK)
        return [_encode(pool_format, block_of(keys, x), block_of(values, x)) for x in firsts]

    stored = {}
    for layer, keys in past.keys.items():
        blocks, are_finite = zip(*jax.device_get(encoded(layer)), strict=True)
        if not all(are_finite):
            raise ValueError(
                f"layer {layer} of the past has a number that is too large for pools of "
                f"{pool_format.name}: use another kv_dtype"
            )
        last = jax.tree.map(
            operator.itemgetter(slice(len(keys) - BLOCK * len(blocks[1:]))), blocks[-1]
        )
        stored[layer] = jax.tree.map(lambda *parts: np.concatenate(parts), *blocks[:-1], last)
    return stored


def block_of(by_rank: Any, first: int) -> np.ndarray:
    """Returns ``BLOCK`` ranks, with zeros past the last."""
    block = by_rank[first : first + BLOCK]
    missing = np.zeros((BLOCK - len(block), *block.shape[1:]), block.dtype)
    return np.concatenate([block, missing]) if len(missing) else block


@functools.partial(jax.jit, static_argnums=0)
def _encode(pool_format: PoolFormat, keys: Array, values: Array) -> tuple[Pool, Array]:
    stored = pool_format.encode(keys, values)
    return stored, jnp.stack([jnp.isfinite(x).all() for x in pool_format.decode(stored)]).all()
