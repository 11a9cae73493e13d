"""Names the pages of a context for its save, and finds them there again. See docs/formats.md."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxpaged.api.saving import pasts
from jaxpaged.api.saving.named import Arrays, int32s, like, named
from jaxpaged.api.saving.packed import TokenLists, to_lists, to_pages
from jaxpaged.cache.config import CacheConfig
from jaxpaged.cache.groups import GLOBAL, RECURRENT
from jaxpaged.cache.pools.arrays import pool_shapes
from jaxpaged.cache.protocols import Pool
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.storage import Origins, PageContents
from jaxpaged.cache.table.group import Packing, TableRows
from jaxpaged.cache.table.host_rows import only_pages
from jaxpaged.io.saved.archive import Archive
from pallas_kernels.ragged import NOWHERE

Rows = dict[str, TableRows]


def describe(rows: Rows) -> dict[str, Any]:
    """Returns the manifest's ``groups``."""
    return {
        name: {
            "pages": [] if _is_compressed(row) else row.logical[: row.size].tolist(),
            "floor": int(row.floor),
        }
        for name, row in rows.items()
    }


def arrays(config: CacheConfig, length: int, rows: Rows, pages: PageContents) -> Arrays:
    """Returns each group's pages or tokens, and its policy's state, by their names in the file."""
    spec, saved, by_layer = config.spec, Arrays(), dict[int, Pool]()
    if biases := pages.biases:
        pages = pages._replace(
            pools={i: pasts.with_bias(x, biases[i]) for i, x in pages.pools.items()}
        )
    for group, row in rows.items():
        saved |= {f"state_{group}_{i}": x for i, x in enumerate(jax.tree.leaves(row.state))}
        if _is_compressed(row):
            lists = to_lists(spec, config.page_size, length, row, pages)
            packing = {
                "length": lists.compressed_at,
                "rope_offset": lists.rope_offset,
                "kept": lists.kept,
            }
            saved |= named("packing", jax.tree.map(np.int32, packing)) | named(
                "places", lists.origins
            )
            by_layer |= lists.stored
            continue
        for bank in spec.banks(group):
            pool = pages.pools[bank.key]
            for array in pool:  # Some other sequence left the rest of the last page there.
                array[-1:, :, :, (length - 1) % config.page_size + 1 :] = 0
            for nth, layer in enumerate(bank.layers):
                by_layer[layer] = type(pool)(*(x[:, nth, :: bank.copies] for x in pool))
    for layer, pool in by_layer.items():
        saved |= {f"{part}_{layer}": array for part, array in pool._asdict().items()}
    return saved


def is_compressed(saved: Arrays) -> bool:
    return any(name.startswith(("packing_", "places_")) for name in saved)


def has_vacant_offsets(saved: Arrays) -> bool:
    """Returns whether it is compressed in the way of version 2."""
    return "packing_vacant" in saved


def saved_row(archive: Archive, saved: Arrays, group: str, empty: TableRows) -> TableRows:
    """Returns the row that a lossy method left, which does not follow from the length."""
    described = archive.contents["groups"][group]
    logical: Any = np.full(len(empty.logical), NOWHERE, np.int32)
    logical[: len(described["pages"])] = described["pages"]
    leaves, tree = jax.tree.flatten(empty.state)
    state = [
        np.reshape(saved[f"state_{group}_{i}"] if x.size else [], x.shape).astype(x.dtype)
        for i, x in enumerate(leaves)
    ]
    size, floor = np.array([len(described["pages"]), described["floor"]], np.int32)
    return TableRows(logical, logical, size, floor, jax.tree.unflatten(tree, state))


def restore(
    config: CacheConfig, archive: Archive, saved: Arrays, rows: Rows
) -> tuple[Rows, PageContents | None]:
    """Returns the rows as they are to be here, and their pages, or None if the file lacks one."""
    rows, pools, origins = dict(rows), dict[int, Pool](), None
    for group, row in rows.items():
        if group == RECURRENT:
            continue
        if group == GLOBAL and is_compressed(saved):
            read = _lists_of_version_2 if has_vacant_offsets(saved) else _lists
            length, lists = pasts.length_of(archive), read(config, archive, saved, row)
            surplus = pasts.described(archive).surplus
            rows[group], (own, origins, _) = to_pages(
                config.spec, config.page_size, length, row, lists, surplus
            )
        elif (own := _pages(config, config.spec, archive, saved, group, row)) is None:  # type: ignore[assignment]
            return rows, None
        pools |= own
    if not pasts.described(archive).biased:
        return rows, PageContents(pools, origins)
    plain = type(pool_shapes(config.pool_format, config.page_shape(next(iter(pools)))))
    unbiased = {key: plain(*pool[:-1]) for key, pool in pools.items()}
    return rows, PageContents(unbiased, origins, {key: pool.bias for key, pool in pools.items()})


def without_pages_behind_past(
    config: CacheConfig, archive: Archive, group: str, fresh: TableRows
) -> TableRows:
    """Returns a fresh run's row, less the pages that its past did not bring and no query needs."""
    start = np.int32(pasts.described(archive).length)
    logical = np.asarray(fresh.logical[: fresh.size])
    is_needed = logical >= config.spec.groups[group].first_visible(start) // config.page_size
    is_saved = np.isin(logical, archive.contents["groups"].get(group, {"pages": []})["pages"])
    return only_pages(fresh, logical[is_needed | is_saved])


def _is_compressed(row: TableRows) -> bool:
    return bool(row.packing and row.packing.length)


def _layer(config: CacheConfig, archive: Archive, saved: Arrays, layer: int, *between: int) -> Pool:
    """Takes a layer's arrays, whose shapes have these axes after the first and before a token's."""
    shapes = pool_shapes(config.pool_format, (0, *between, config.spec.layers[layer].head_dim))
    if pasts.described(archive).biased:
        shapes = pasts.with_bias(shapes, jax.ShapeDtypeStruct((0, *between), np.float32))
    parts = {}
    for name, x in shapes._asdict().items():
        parts[name] = saved.pop(f"{name}_{layer}", np.zeros(x.shape, x.dtype))
        if (parts[name].shape[1:], parts[name].dtype) != (x.shape[1:], x.dtype):
            raise ValueError(f"layer {layer} has the wrong shape or dtype")
    return shapes._replace(**parts)


def _pages(
    config: CacheConfig, spec: KVSpec, archive: Archive, saved: Arrays, group: str, row: TableRows
) -> dict[int, Pool] | None:
    """Returns the blocks of the pages that a row lists, or None if the file lacks one."""
    listed = archive.contents["groups"].get(group, {"pages": []})["pages"]
    place = {page: index for index, page in enumerate(listed)}
    wanted = [place.get(page, -1) for page in row.logical[: row.size].tolist()]
    if -1 in wanted:
        return None
    blocks = {}
    for bank in spec.banks(group):
        layers = [
            _layer(config, archive, saved, i, bank.kv_heads, config.page_size) for i in bank.layers
        ]
        stacked = (
            np.stack([x[wanted] for x in part], axis=1) for part in zip(*layers, strict=True)
        )
        blocks[bank.key] = type(layers[0])(*(x.repeat(bank.copies, axis=2) for x in stacked))
    return blocks


def _lists(config: CacheConfig, archive: Archive, saved: Arrays, row: TableRows) -> TokenLists:
    shapes = {
        "length": int32s(),
        "rope_offset": int32s(),
        "kept": int32s(*config.spec.compressed_shape),
    }
    packing = like("packing", saved, shapes)
    each = int32s(int(packing["kept"].sum(dtype=np.int64)))
    return TokenLists(
        compressed_at=int(packing["length"]),
        rope_offset=int(packing["rope_offset"]),
        kept=packing["kept"],
        stored={
            layer: _layer(config, archive, saved, layer) for layer in config.spec.owners(GLOBAL)
        },
        origins=like("places", saved, Origins(each, each)),
    )


def _lists_of_version_2(
    config: CacheConfig, archive: Archive, saved: Arrays, row: TableRows
) -> TokenLists:
    """Reads whole pages, in which no head is packed, and the shorter have vacant offsets."""
    spec, page_size = dataclasses.replace(config.spec, mesh=None), config.page_size
    shape, length, size = spec.compressed_shape, len(archive.contents["tokens"]), int(row.size)
    old = like(
        "packing", saved, {"length": int32s(), "rope_offset": int32s(), "vacant": int32s(*shape)}
    )
    packing, end = Packing(packed=np.zeros_like(old["vacant"]), **old), -(-length // page_size)
    moved = packing.length - (end - size) * page_size  # Offsets, the vacant ones included.
    if not (
        row.logical[:size].tolist() == list(range(end - size, end))
        and 0 < packing.length <= length
        and 0 <= packing.vacant.min() <= packing.vacant.max() <= moved
    ):
        raise ValueError("its pages do not agree with its last compression")
    block, pools = (
        int32s(size, *shape, page_size),
        _pages(config, spec, archive, saved, GLOBAL, row),
    )
    pages = PageContents(pools or {}, like("places", saved, Origins(block, block)))
    return to_lists(spec, page_size, length, row._replace(packing=packing), pages)
