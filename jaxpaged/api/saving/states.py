"""Saves and restores a context's recurrent state and its snapshots. See docs/formats.md."""

import numpy as np

from jaxpaged import validate
from jaxpaged.api.saving.named import Arrays, like, named
from jaxpaged.cache.spec import KVSpec
from jaxpaged.engine import ExportedContext, ExportedSnapshot
from jaxpaged.io.saved.archive import Archive


def describe(exported: ExportedContext) -> dict[str, list[int]]:
    """Returns what the manifest gains: the length of each snapshot, if there are any."""
    return {"snapshots": [x.length for x in exported.snapshots]} if exported.snapshots else {}


def arrays(exported: ExportedContext) -> Arrays:
    saved = named("recurrent", exported.states)
    for snapshot in exported.snapshots:
        saved |= named(f"snapshot_{snapshot.length}", snapshot.states)
        if snapshot.hidden is not None:
            saved[f"snapshot_{snapshot.length}_hidden"] = snapshot.hidden
    return saved


def listed(archive: Archive) -> list[int]:
    """Returns the lengths of a save's snapshots."""
    return list(archive.contents.get("snapshots", []))


def restore(
    plain: ExportedContext, archive: Archive, saved: Arrays, spec: KVSpec
) -> ExportedContext:
    """Adds the state and the snapshots to a context."""
    if not (spec.states and plain.token_ids):
        return plain
    snapshots = []
    for length in listed(archive):
        validate.integer("a snapshot's length", length, 1, len(plain.token_ids) - 1)
        hidden = saved.get(f"snapshot_{length}_hidden")
        if hidden is not None and (hidden.ndim != 2 or len(hidden) != 1):
            raise ValueError(
                f"the snapshot at {length} has an output of the shape {np.shape(hidden)}"
            )
        states = like(f"snapshot_{length}", saved, spec.states)
        snapshots.append(ExportedSnapshot(length, states, hidden))
    return plain._replace(states=like("recurrent", saved, spec.states), snapshots=tuple(snapshots))
