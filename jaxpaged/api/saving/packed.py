"""Turns a compressed sequence's pages into lists of its tokens for a save, and back.

A list has the tokens of a layer's first KV head, oldest first, and then those of the next. So it is
no larger than what is kept, and does not depend on how a mesh has packed the pages.
"""

from typing import Annotated, Any, NamedTuple

import jax
import numpy as np

from jaxpaged.cache.bank import Bank
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.packing import Places, locate, runs_in
from jaxpaged.cache.protocols import Pool
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.storage import Origins, PageContents
from jaxpaged.cache.table.group import Packing, TableRows
from jaxpaged.cache.table.host_rows import packed_row

Counts = Annotated[np.ndarray, "layers kv_heads"]


class TokenLists(NamedTuple):
    """What the global layers hold of a compressed sequence."""

    compressed_at: int  # Its length at its last compression.
    rope_offset: int
    kept: Counts  # The tokens that this left in each head. Every later token follows them.
    stored: dict[int, Pool]  # By layer, with arrays `[tokens, ...]`.
    origins: Origins  # `[tokens]`: of the kept tokens alone, layer after layer.


def to_lists(
    spec: KVSpec, page_size: int, length: int, row: TableRows, pages: PageContents
) -> TokenLists:
    packing: Any = row.packing
    later = length - int(packing.length)
    held = packing.packed + row.size * page_size - -length % page_size - packing.vacant
    kept, stored = (held - later) * spec.has_head, {}
    for bank in spec.banks(GLOBAL):
        for nth, layer in enumerate(bank.layers):
            places = _places(bank, packing, kept + later, page_size, nth)[0]
            stored[layer] = jax.tree.map(lambda x, at=places: x[at], pages.pools[bank.key])
    places = _places_of_origins(spec, packing, kept, page_size)
    origins = jax.tree.map(lambda x: x[places], pages.origins)
    return TokenLists(int(packing.length), int(packing.rope_offset), kept, stored, origins)


def to_pages(
    spec: KVSpec, page_size: int, length: int, row: TableRows, lists: TokenLists, surplus: int
) -> tuple[TableRows, PageContents]:
    """Lays the tokens out as that compression would have here. A bad list is a ``ValueError``.

    A head may have up to ``surplus`` more tokens than the sequence has positions.
    """
    kept, compressed_at = lists.kept, lists.compressed_at
    if not (
        -surplus <= lists.rope_offset <= compressed_at <= row.floor <= length
        and 0 <= kept.min() <= kept.max() <= compressed_at + surplus
        and not (kept * ~spec.has_head).any()
    ):
        raise ValueError("its pages do not agree with its last compression")
    width = len(row.logical)
    row = packed_row(spec, page_size, row, kept, compressed_at, length, lists.rope_offset)
    if row.size > width:
        raise ValueError("it has more pages than a sequence can hold")
    packing: Any = row.packing

    def empty(bank: Bank, like: Any) -> Any:
        shape = int(row.size), len(bank.layers), bank.pool_heads, page_size
        return jax.tree.map(lambda x: np.zeros(shape + x.shape[1:], x.dtype), like)

    pools = {}
    for bank in spec.banks(GLOBAL):
        pools[bank.key] = empty(bank, lists.stored[bank.key])
        for nth, layer in enumerate(bank.layers):
            for places in _places(bank, packing, kept + length - compressed_at, page_size, nth):
                _fill(pools[bank.key], places, lists.stored[layer])
    origins = empty(spec.origins_bank, lists.origins)
    _fill(origins, _places_of_origins(spec, packing, kept, page_size), lists.origins)
    return row, PageContents(pools, origins)


def _fill(block: Any, places: Places, tokens: Any) -> None:
    for array, own in zip(block, tokens, strict=True):
        if len(own) != len(places.page):
            raise ValueError("a layer has the wrong number of tokens")
        array[places] = own


def _places(bank: Bank, packing: Packing, counts: Counts, page_size: int, nth: int) -> list[Places]:
    """Returns the places of a layer's list of tokens, for each copy that a mesh has of a head."""
    own = bank.select(counts)[nth]
    ranks: Any = np.broadcast_to(np.arange(own.max(), dtype=np.int32), (len(own), own.max()))
    runs = runs_in(bank, packing.packed, packing.vacant).of_layer(nth)
    places, is_held = locate(bank, runs, ranks, page_size), ranks < own[:, None]
    copy = np.arange(len(own))[:, None] % bank.copies
    return [Places(*(x[is_held & (copy == n)] for x in places)) for n in range(bank.copies)]


def _places_of_origins(spec: KVSpec, packing: Packing, kept: Counts, page_size: int) -> Places:
    bank = spec.origins_bank
    by_layer = [_places(bank, packing, kept, page_size, nth)[0] for nth in range(len(kept))]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *by_layer)
