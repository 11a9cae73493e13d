"""Where each head's tokens lie in a sequence's pages. It works on JAX and NumPy arrays alike.

A page has a *cell* of ``page_size`` tokens for each layer and KV head. Ordinarily a head's tokens
fill its own cells, so the longest head would decide how many pages a sequence holds. When heads
keep uneven counts, compression *packs* them instead: it lays their tokens end to end through all
the cells of the row's first pages. Only the last, partly filled page stays ordinary, so appending,
forking and counting pages work as they do for any row.

A token's *rank* is its place among those that its head holds, oldest first. An *offset* counts a
head's own places along the row's pages.
"""

from typing import Annotated, Any, NamedTuple

from jax import Array

from jaxpaged.cache.bank import Bank
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.spec import KVSpec

ByHead = Annotated[Array, "... layers kv_heads"]  # Over the global layers that have pools.


class Runs(NamedTuple):
    """The tokens of each head that a bank's pool has: a packed run, and then its own offsets."""

    layer: Annotated[Array, "... layers pool_heads"]  # Its place in the bank.
    first: Array  # Where the run begins, among the packed tokens of the head's device.
    length: Array
    vacant: Array  # Its own tokens begin at this offset.

    def of_layer(self, nth: Array | int) -> "Runs":
        return Runs(*(x[..., nth, :] for x in self))


class Places(NamedTuple):
    """An index of tokens into a row's pages, ``[pages, layers, pool_heads, page_size]``."""

    page: Array
    layer: Array
    head: Array
    offset: Array


class Arrangement(NamedTuple):
    """The pages that compression gives a sequence. The fields are as in ``Packing``."""

    pages: Annotated[Array, ""]
    packed: ByHead
    vacant: ByHead


def runs_in(bank: Bank, packed: ByHead, vacant: ByHead) -> Runs:
    """Returns the runs of a bank's heads. Each device packs those that it has, layer by layer."""
    count = bank.select(packed)
    by_device = _by_device(bank, count)
    in_order = by_device.reshape(*by_device.shape[:-2], -1)
    first = (in_order.cumsum(axis=-1, dtype=count.dtype) - in_order).reshape(by_device.shape)
    layer = count * 0 + _arange(len(bank.layers), count)[:, None]
    return Runs(layer, first.swapaxes(-2, -3).reshape(count.shape), count, bank.select(vacant))


def locate(
    bank: Bank, runs: Runs, ranks: Annotated[Array, "... pool_heads n"], page_size: int
) -> Places:
    """Returns the places of each head's tokens of these ranks, which it must hold."""
    layer, first, count, vacant = (x[..., None] for x in runs)
    head, per_device = _arange(bank.pool_heads, ranks)[:, None], bank.device_heads
    where, is_packed = ranks.__array_namespace__().where, ranks < count
    cell, offset = divmod(where(is_packed, first + ranks, vacant + ranks - count), page_size)
    page, in_page = divmod(cell, len(bank.layers) * per_device)
    return Places(
        page=where(is_packed, page, cell),
        layer=where(is_packed, in_page // per_device, layer),
        head=where(is_packed, head - head % per_device + in_page % per_device, head),
        offset=offset,
    )


def arrange(spec: KVSpec, kept: ByHead, length: Any, page_size: int) -> Arrangement:
    """Returns the fewest pages that hold that many tokens of each head, after ``length``.

    Each head's newest tokens end where the sequence does. Heads are packed only if that saves a
    page, and on a mesh the fullest device decides how many it takes.
    """
    xp, in_last_page, unfilled = kept.__array_namespace__(), length % page_size, -length % page_size
    ordinary = xp.maximum(-(-(kept.max() + unfilled) // page_size), 1)
    packed = xp.maximum(kept - in_last_page, 0)
    packed_pages = [
        -(-_by_device(bank, bank.select(packed)).sum(axis=(1, 2)).max() // (bank.cells * page_size))
        for bank in spec.banks(GLOBAL)
    ]
    pages = xp.minimum(xp.maximum(xp.stack(packed_pages).max() + (in_last_page > 0), 1), ordinary)
    packed = packed * (pages < ordinary)
    vacant = pages * page_size - unfilled - (kept - packed)
    return Arrangement(*(x.astype(kept.dtype) for x in (pages, packed, vacant)))


def most_room(spec: KVSpec, most_kept: int, mean_kept: int, page_size: int) -> int:
    """Returns a number of uncompressed tokens whose pages suffice for heads within these bounds."""
    total = mean_kept * sum(spec.layers[i].kv_heads for i in spec.owners(GLOBAL))
    # At worst one device has all of the tokens, in as many copies as it can.
    packed = (-(-total * min(x.copies, x.device_heads) // x.cells) for x in spec.banks(GLOBAL))
    return min(most_kept, max(packed) + page_size)


def _by_device(bank: Bank, x: Array) -> Annotated[Array, "... devices layers device_heads"]:
    return x.reshape(*x.shape[:-1], -1, bank.device_heads).swapaxes(-2, -3)


def _arange(count: int, like: Array) -> Array:
    return like.__array_namespace__().arange(count, dtype=like.dtype)
