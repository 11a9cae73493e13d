"""Saves and restores a context's edits, and the arrays that they left. See docs/formats.md."""

import json
from typing import Any

import jax
import numpy as np

from jaxpaged import methods, scores, validate  # noqa: F401  A save may name any of their classes.
from jaxpaged.cache import registry
from jaxpaged.cache.compression.observation import Observation
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import SparseAttention
from jaxpaged.cache.storage import Origins
from jaxpaged.cache.table.group import Packing
from jaxpaged.engine import Edit, Engine, History, MemoryModel, Snapshot, Unsaved
from jaxpaged.errors import CheckpointError
from jaxpaged.io.saved.archive import Archive

Arrays = dict[str, Any]


def describe(snapshot: Snapshot, sparse: SparseAttention | None) -> dict[str, Any] | None:
    """Returns the manifest's ``edits``, or None for a context that no method has changed."""
    history, sparse_part = snapshot.history, None
    if sparse and history.is_sparse(len(snapshot.token_ids) - 1):
        sparse_part = _describe_sparse(sparse) | {"from": history.sparse_from}
    if not (snapshot.edited_at or sparse_part):
        return None
    edits = [
        {
            "length": x.length,
            "compression": x.is_compression,
            "dropped": x.dropped,
            "method": x.method and type(x.method).__name__,
            "policy": registry.arguments_of(x.method) if registry.is_registered(x.method) else None,
        }
        for x in history.edits
    ]
    return {"list": edits, "last": snapshot.edited_at, "sparse": sparse_part}


def arrays(snapshot: Snapshot, page_size: int) -> Arrays:
    """Returns the arrays that edits have left, by their names in the file."""
    saved: Arrays = {}
    packing = snapshot.rows[GLOBAL].packing if GLOBAL in snapshot.rows else None
    if packing and packing.length and snapshot.pages:
        saved |= _named("packing", packing) | _named("places", snapshot.pages.origins)
    if snapshot.hidden_at_edit is not None:
        saved["hidden_at_edit"] = snapshot.hidden_at_edit
    if seen := snapshot.observation:
        used = int(snapshot.rows[GLOBAL].size) * page_size
        totals = {layer: x[:, :used] for layer, x in seen.totals.items()}
        saved |= _named("observation", seen._replace(totals=totals))
    return saved


def dropped(archive: Archive) -> int:
    """Returns how many tokens compression has dropped, for which a pool needs no room."""
    edits = archive.contents.get("edits", {"list": []})["list"]
    return max((validate.integer("the tokens dropped", x["dropped"], 0) for x in edits), default=0)


def is_packed(saved: Arrays) -> bool:
    return any(name.startswith(("packing_", "places_")) for name in saved)


def restore(
    plain: Snapshot,
    archive: Archive,
    saved: Arrays,
    engine: Engine,
    unseen: Observation | None,
) -> Snapshot:
    """Adds the edits to a snapshot. ``unseen`` is an empty observation, if the engine needs one."""
    memory = engine.sizes.memory
    length, described = len(plain.token_ids), archive.contents.get("edits")
    if described is None:
        if is_packed(saved):
            raise ValueError("it is compressed, but lists no edit")
        return plain._replace(
            history=History(sparse_from=_sparse_from(archive, None, memory.sparse, length))
        )
    if any(x["compression"] for x in described["list"]) and not memory.is_compressible:
        raise CheckpointError(
            f"{archive.folder} is compressed, which this LLM's sparse= or retention does not "
            "allow: restore it without them"
        )
    edits: tuple[Edit, ...] = ()
    for each in described["list"]:
        edits += (_edit(each, engine, History(edits), length),)
    if [x.length for x in edits] != sorted(x.length for x in edits):
        raise ValueError("its edits are out of order")
    least = edits[-1].length if edits else 0
    snapshot = plain._replace(
        history=History(edits, _sparse_from(archive, described["sparse"], memory.sparse, length)),
        edited_at=validate.integer("the last edit's length", described["last"], least, length),
        hidden_at_edit=saved.get("hidden_at_edit"),
    )
    if unseen is not None and "observation_end" in saved:
        snapshot = snapshot._replace(observation=_observation(saved, unseen))
    return _with_packing(snapshot, saved, memory) if is_packed(saved) else snapshot


def _with_packing(snapshot: Snapshot, saved: Arrays, memory: MemoryModel) -> Snapshot:
    if snapshot.pages is None:
        return snapshot
    row, length = snapshot.rows[GLOBAL], len(snapshot.token_ids)
    compressed_shape = memory.spec.compressed_shape
    packing = _like("packing", saved, Packing(_int32s(), _int32s(*compressed_shape), _int32s()))
    size, end = int(row.size), -(-length // memory.page_size)
    packed = packing.length - (end - size) * memory.page_size  # Slots, the vacant ones included.
    if not (
        row.logical[:size].tolist() == list(range(end - size, end))
        and 0 <= packing.rope_offset < packing.length <= row.floor <= snapshot.edited_at
        and 0 <= packing.vacant.min() <= packing.vacant.max() <= packed
    ):
        raise ValueError("its pages do not agree with its last compression")
    shape = _int32s(size, *compressed_shape, memory.page_size)
    return snapshot._replace(
        rows=snapshot.rows | {GLOBAL: row._replace(packing=packing)},
        pages=snapshot.pages._replace(origins=_like("places", saved, Origins(shape, shape))),
    )


def _edit(described: dict[str, Any], engine: Engine, before: History, most: int) -> Edit:
    length = validate.integer("an edit's length", described["length"], most=most)
    if (settings := described["policy"]) is None:
        dropped = validate.integer("the tokens dropped", described["dropped"], 0, length)
        return Edit(length, Unsaved(bool(described["compression"])), dropped=dropped)
    method = registry.rebuild(described.get("method", "TopTokens"), **settings)
    return engine.compression(length, before, method)


def _describe_sparse(method: SparseAttention) -> dict[str, Any]:
    return {type(method).__name__.lower(): json.loads(json.dumps(vars(method)))}


def _sparse_from(
    archive: Archive, saved: Any, method: SparseAttention | None, length: int
) -> int | None:
    """Returns where the restored context's prompt ends, if ``method`` is the one that it needs."""
    if saved is None:
        return length if method else None
    theirs = {name: arguments for name, arguments in dict(saved).items() if name != "from"}
    if method is None or theirs != _describe_sparse(method):
        raise CheckpointError(
            f"{archive.folder} was saved under the sparse attention {theirs}, but this LLM has "
            f"sparse={method}: use the same"
        )
    return validate.integer("the prompt's length", saved["from"], 0, length)


def _observation(saved: Arrays, unseen: Observation) -> Observation:
    """Returns the saved observation, with its totals padded to this table's width."""
    for layer, empty in unseen.totals.items():
        name = f"observation_totals_{layer}"
        saved[name] = np.pad(saved[name], ((0, 0), (0, empty.shape[1] - saved[name].shape[1])))
    return _like("observation", saved, unseen)


def _name(prefix: str, path: Any) -> str:
    return f"{prefix}_{jax.tree_util.keystr(path, simple=True, separator='_')}"


def _named(prefix: str, tree: Any) -> Arrays:
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(prefix, path): np.atleast_1d(x) for path, x in leaves}


def _int32s(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.int32)


def _like(prefix: str, saved: Arrays, empty: Any) -> Any:
    """Returns the arrays that ``_named`` saved, with the shapes and dtypes of ``empty``."""
    return jax.tree.map_with_path(
        lambda path, x: saved[_name(prefix, path)].reshape(x.shape).astype(x.dtype), empty
    )
