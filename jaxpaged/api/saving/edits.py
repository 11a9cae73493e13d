"""Saves and restores a context's edits, and the arrays that they left. See docs/formats.md."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxpaged import methods, scores, validate  # noqa: F401  A save may name any of their classes.
from jaxpaged.api.saving import pasts
from jaxpaged.api.saving.named import Arrays, like, named
from jaxpaged.api.saving.pages import has_vacant_offsets, is_compressed
from jaxpaged.cache import registry
from jaxpaged.cache.compression.observation import Observation
from jaxpaged.cache.compression.tokens import Probe
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import SparseAttention
from jaxpaged.cache.spec import KVSpec
from jaxpaged.engine import Edit, Engine, ExportedContext, History, Unsaved
from jaxpaged.errors import CheckpointError
from jaxpaged.io.saved.archive import Archive
from jaxpaged.methods.threshold import keeping


def describe(exported: ExportedContext, sparse: SparseAttention | None) -> dict[str, Any] | None:
    """Returns the manifest's ``edits``, or None for a context that no method has changed."""
    history, sparse_part = exported.history, None
    if sparse and history.is_sparse(len(exported.token_ids) - 1):
        sparse_part = _describe_sparse(sparse) | {"from": history.sparse_from}
    if not (exported.edited_at or sparse_part):
        return None
    edits = [
        {
            "length": x.length,
            "compression": x.is_compression,
            "dropped": x.dropped,
            "method": x.method and type(x.method).__name__,
            "policy": registry.arguments_of(x.method) if registry.is_registered(x.method) else None,
            # As they were, so that a replay does not depend on the tokenizer.
            "probes": list(x.probes)
            if getattr(getattr(x.method, "score", None), "probes", None)
            else None,
        }
        for x in history.edits
    ]
    return {"list": edits, "last": exported.edited_at, "sparse": sparse_part}


def arrays(exported: ExportedContext) -> Arrays:
    """Returns the arrays that edits have left beside the pages, by their names in the file."""
    edits = enumerate(exported.history.edits)
    saved: Arrays = {f"kept_{i}": x.kept_bits for i, x in edits if x.kept_bits is not None}
    if exported.hidden_at_edit is not None:
        saved["hidden_at_edit"] = exported.hidden_at_edit
    if seen := exported.observation:
        trim = functools.partial(jax.tree.map, _without_trailing_zeros)
        seen = _with_numbered_records(seen, trim)
        saved |= named("observation", seen._replace(totals=trim(seen.totals)))
    return saved


def _without_trailing_zeros(by_rank: np.ndarray) -> np.ndarray:
    return by_rank[:, : len(np.trim_zeros(by_rank.any(axis=0), "b"))]


def listed(archive: Archive) -> list[Any]:
    return list(archive.contents.get("edits", {"list": []})["list"])


def dropped(archive: Archive) -> int:
    """Returns how many tokens compression has dropped, for which a pool needs no room."""
    each = (validate.integer("the tokens dropped", x["dropped"], 0) for x in listed(archive))
    return max([pasts.described(archive).dropped, *each])


def restore(
    plain: ExportedContext,
    archive: Archive,
    saved: Arrays,
    engine: Engine,
    unseen: Observation | None,
) -> ExportedContext:
    """Adds the edits to a context. ``unseen`` is an empty observation, if the engine needs one."""
    memory = engine.sizes.memory
    length, described = len(plain.token_ids), archive.contents.get("edits")
    past = plain.history.past
    if described is None:
        if is_compressed(saved) or past:
            raise ValueError("it is compressed or has a past, but lists no edit")
        return plain._replace(
            history=History(sparse_from=_sparse_from(archive, None, memory.sparse, length))
        )
    if any(x["compression"] for x in described["list"]) and not memory.is_compressible:
        raise CheckpointError(
            f"{archive.folder} is compressed, which this LLM's sparse= or retention does not "
            "allow: restore it without them"
        )
    edits: tuple[Edit, ...] = ()
    for nth, each in enumerate(described["list"]):
        edits += (
            _edit(
                each, saved.get(f"kept_{nth}"), engine, History(edits, past=past), plain.token_ids
            ),
        )
    if [x.length for x in edits] != sorted(x.length for x in edits):
        raise ValueError("its edits are out of order")
    least = edits[-1].length if edits else plain.history.start
    exported = plain._replace(
        history=History(
            edits, _sparse_from(archive, described["sparse"], memory.sparse, length), past
        ),
        edited_at=validate.integer("the last edit's length", described["last"], least, length),
        hidden_at_edit=saved.get("hidden_at_edit"),
    )
    if unseen is not None and "observation_end" in saved:
        exported = exported._replace(observation=_observation(saved, unseen, memory.spec))
    if is_compressed(saved) and saved["packing_length"].item() > exported.edited_at:
        raise ValueError("its pages do not agree with its last compression")
    return exported


def _edit(
    described: dict[str, Any], kept_bits: Any, engine: Engine, before: History, token_ids: list[int]
) -> Edit:
    length = validate.integer(
        "an edit's length", described["length"], before.start + 1, len(token_ids)
    )
    dropped = validate.integer("the tokens dropped", described["dropped"], 0, length)
    if kept_bits is not None:
        spec = engine.sizes.memory.spec
        layers, heads = spec.owners(GLOBAL), spec.compressed_shape[1]
        mask = np.zeros((*spec.model_shape, length), bool)
        mask[layers, :heads] = np.unpackbits(kept_bits, axis=2, count=length)
        method = keeping(mask)
    elif (settings := described["policy"]) is not None:
        method = registry.rebuild(described.get("method", "TopTokens"), **settings)
    else:
        return Edit(length, Unsaved(bool(described["compression"])), dropped=dropped)
    probes = None if described.get("probes") is None else [Probe(*x) for x in described["probes"]]
    [edit] = engine.edits(token_ids[:length], before, method, probes)
    return dataclasses.replace(edit, dropped=max(edit.dropped, dropped), kept_bits=kept_bits)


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


def _with_numbered_records(seen: Observation, change_notes: Callable[[Any], Any]) -> Observation:
    """Numbers the records, whose keys are digests that another version of JAX would change."""
    records = [x._replace(notes=change_notes(x.notes)) for x in seen.records.values()]
    return seen._replace(records={str(nth): x for nth, x in enumerate(records)})


def _observation(saved: Arrays, unseen: Observation, spec: KVSpec) -> Observation:
    """Returns the saved observation, with its totals and notes padded to this table's width."""
    empty = _with_numbered_records(unseen, lambda notes: notes)
    by_rank = {
        "totals": empty.totals,
        "records": {k: {"notes": x.notes} for k, x in empty.records.items()},
    }
    for name, zeros in named("observation", by_rank).items():
        own = saved.get(name, zeros[:, :0])
        saved[name] = np.pad(own, ((0, 0), (0, zeros.shape[1] - own.shape[1])))
    seen = like("observation", saved, empty)
    if has_vacant_offsets(saved):  # Its totals went by offset, the vacant ones included.
        vacant = saved["packing_vacant"].reshape(spec.compressed_shape)
        for layer, totals in seen.totals.items():
            for own, skipped in zip(totals, vacant[spec.pool_index(layer)], strict=False):
                own[:] = np.pad(own[skipped:], (0, skipped))
    return seen._replace(records=dict(zip(unseen.records, seen.records.values(), strict=True)))
