"""What version 2 adds to a saved context: its edits, and what they left. See docs/formats.md."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxpaged import scores, validate
from jaxpaged.cache.compression.observation import Observation
from jaxpaged.cache.rehearsal import Description, digest_score
from jaxpaged.cache.spec import GLOBAL, KVSpec
from jaxpaged.cache.storage import Places
from jaxpaged.cache.table.group import Packing
from jaxpaged.engine.compression_schedule import CompressionSchedule
from jaxpaged.engine.contexts import Snapshot
from jaxpaged.engine.engine import Engine
from jaxpaged.engine.history import Edit, History, Unsaved
from jaxpaged.engine.memory_model import MemoryModel
from jaxpaged.errors import CheckpointError
from jaxpaged.io.saved.archive import Archive
from jaxpaged.methods.top_tokens import TopTokens

Arrays = dict[str, Any]
_BUILT_IN = {name: getattr(scores, name) for name in scores.__all__}


def describe(snapshot: Snapshot, schedule: CompressionSchedule) -> dict[str, Any] | None:
    """None if version 1 holds all of it."""
    history, sparse = snapshot.history, None
    if schedule.quest and history.is_sparse(len(snapshot.token_ids) - 1):
        sparse = {"quest": dataclasses.asdict(schedule.quest), "from": history.sparse_from}
    if not (snapshot.edited_at or sparse):
        return None
    edits = [
        {
            "length": x.length,
            "compression": x.is_compression,
            "dropped": x.dropped,
            "policy": _settings(x.change),
        }
        for x in history.edits
    ]
    return {"list": edits, "last": snapshot.edited_at, "sparse": sparse}


def arrays(snapshot: Snapshot, schedule: CompressionSchedule, page_size: int) -> Arrays:
    saved: Arrays = {}
    packing = snapshot.rows[GLOBAL].packing if GLOBAL in snapshot.rows else None
    if packing and packing.length and snapshot.pages:
        saved |= _named("packing", packing) | _named("places", snapshot.pages.places)
    if snapshot.hidden_at_edit is not None:
        saved["hidden_at_edit"] = snapshot.hidden_at_edit
    if schedule.period and schedule.reads and (seen := snapshot.observation):
        totals = seen.totals if schedule.reads.totals else {}
        queries, scales = (seen.queries, seen.scales) if schedule.reads.queries else ({}, {})
        used = int(snapshot.rows[GLOBAL].size) * page_size
        totals = {layer: x[:, :used] for layer, x in totals.items()}
        saved |= _named("observation", Observation(seen.start, seen.end, queries, scales, totals))
    return saved


def dropped(archive: Archive) -> int:
    """The tokens that take no room, which a pool need not hold."""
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
    """Adds to what version 1 holds. ``unseen`` is an empty observation, if the engine needs one."""
    needs, schedule = engine.sizes.needs, engine.schedule
    length, described = len(plain.token_ids), archive.contents.get("edits")
    if described is None:
        if is_packed(saved):
            raise ValueError("it is compressed, but lists no edit")
        return plain._replace(
            history=History(sparse_from=_sparse_from(archive, None, schedule, length))
        )
    edits: tuple[Edit, ...] = ()
    for each in described["list"]:
        edits += (_edit(each, engine, History(edits), length),)
    if [x.length for x in edits] != sorted(x.length for x in edits):
        raise ValueError("its edits are out of order")
    if any(x.is_compression for x in edits) and (schedule.quest or not needs.is_compressible):
        raise CheckpointError(
            f"{archive.folder} is compressed, which this LLM's sparse= or retention does not "
            "allow: restore it without them"
        )
    least = edits[-1].length if edits else 0
    snapshot = plain._replace(
        history=History(edits, _sparse_from(archive, described["sparse"], schedule, length)),
        edited_at=validate.integer("the last edit's length", described["last"], least, length),
        hidden_at_edit=saved.get("hidden_at_edit"),
    )
    if unseen is not None and "observation_end" in saved:
        snapshot = snapshot._replace(observation=_observation(saved, unseen))
    return _with_packing(snapshot, saved, needs) if is_packed(saved) else snapshot


def describe_retention(policy: TopTokens, spec: KVSpec) -> Description:
    """Equal for policies that keep the same tokens."""
    own = digest_score(policy.score, spec) if _settings(policy) is None else None

    def describe() -> str:
        fields = vars(policy) | ({"score": f"#{own()}"} if own else {})
        return f"TopTokens({', '.join(f'{name}={value}' for name, value in fields.items())})"

    return describe


def _with_packing(snapshot: Snapshot, saved: Arrays, needs: MemoryModel) -> Snapshot:
    if snapshot.pages is None:
        return snapshot
    row, compressed_shape, length = (
        snapshot.rows[GLOBAL],
        needs.spec.compressed_shape,
        len(snapshot.token_ids),
    )
    packing = _like("packing", saved, Packing(_int32s(), _int32s(*compressed_shape), _int32s()))
    size, end = int(row.size), -(-length // needs.page_size)
    packed = packing.length - (end - size) * needs.page_size  # Slots, the vacant ones included.
    if not (
        row.logical[:size].tolist() == list(range(end - size, end))
        and 0 <= packing.rope_offset < packing.length <= row.floor <= snapshot.edited_at
        and 0 <= packing.vacant.min() <= packing.vacant.max() <= packed
    ):
        raise ValueError("its pages do not agree with its last compression")
    shape = _int32s(size, *compressed_shape, needs.page_size)
    return snapshot._replace(
        rows=snapshot.rows | {GLOBAL: row._replace(packing=packing)},
        pages=snapshot.pages._replace(places=_like("places", saved, Places(shape, shape))),
    )


def _settings(change: object) -> dict[str, Any] | None:
    """Of a policy that has no function of the user's own."""
    if not isinstance(change, TopTokens) or type(change.score) not in _BUILT_IN.values():
        return None
    return vars(change) | {"score": {"name": type(change.score).__name__, **vars(change.score)}}


def _edit(described: dict[str, Any], engine: Engine, before: History, most: int) -> Edit:
    length = validate.integer("an edit's length", described["length"], most=most)
    if (settings := described["policy"]) is None:
        dropped = validate.integer("the tokens dropped", described["dropped"], 0, length)
        return Edit(length, Unsaved(bool(described["compression"])), dropped=dropped)
    score = dict(settings["score"])
    policy = TopTokens(**settings | {"score": _BUILT_IN[score.pop("name")](**score)})
    return engine.edits.compression_at(length, before, policy)


def _sparse_from(
    archive: Archive, sparse: Any, schedule: CompressionSchedule, length: int
) -> int | None:
    if sparse is None:
        return length if schedule.quest else None
    if schedule.quest is None or sparse["quest"] != dataclasses.asdict(schedule.quest):
        raise CheckpointError(
            f"{archive.folder} was saved under Quest with {sparse['quest']}, but this LLM has "
            f"sparse={schedule.quest}: use the same"
        )
    return validate.integer("the prompt's length", sparse["from"], 0, length)


def _observation(saved: Arrays, unseen: Observation) -> Observation:
    """A file holds only the totals of slots in use, so it opens in a table of any width."""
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
    """The inverse of ``_named``, with the shapes and dtypes of ``empty``."""
    return jax.tree.map_with_path(
        lambda path, x: saved[_name(prefix, path)].reshape(x.shape).astype(x.dtype), empty
    )
