"""Writes and reads saved contexts: tokens, resident pages, and what those pages are valid for."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import jax

from jaxpaged.api.saving import computation, edits, pages, pasts, states, unscaled
from jaxpaged.api.saving.computation import Computation
from jaxpaged.api.saving.digests import describe_lossy_methods
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.past.paged import PagedPast
from jaxpaged.cache.past.value import Past
from jaxpaged.cache.pools.arrays import count_bytes
from jaxpaged.cache.protocols import Pool
from jaxpaged.cache.storage import PageContents
from jaxpaged.device.sharding import devices
from jaxpaged.driver.loop import Loop
from jaxpaged.engine import IN_PAST, MOST_SNAPSHOTS, Engine, ExportedContext, History
from jaxpaged.errors import CheckpointError, OutOfPages
from jaxpaged.io.saved.archive import (
    Archive,
    damaged,
    despite_savers,
    on_every_host,
    open_archive,
    write_archive,
)
from jaxpaged.io.saved.fingerprint import difference, fingerprint
from jaxpaged.models.settings import MAX_WIDTH

Path = str | os.PathLike[str]
_COMPUTES_ELSE = "it computes something else from the same weights"


class ContextFiles:
    """Reads and writes the saves of one engine, which goes on with other calls meanwhile."""

    def __init__(self, engine: Engine, loop: Loop) -> None:
        self._engine, self._loop = engine, loop
        self._memory, self._mesh = engine.sizes.memory, engine.sizes.memory.spec.mesh
        self._fingerprint: dict[str, Any] | None = None
        self._descriptions = describe_lossy_methods(engine.cache_config)

    def provenance(self) -> dict[str, Any]:
        """Returns the model and settings that this engine's pages are valid for. Pause it first."""
        if self._fingerprint is None:
            model = self._engine.model
            self._fingerprint = fingerprint(model.build(), model.dtype)
            self._fingerprint["computation"] = computation.describe(model)
        # What the last bits of a deterministic engine's pages depend on.
        machine = [jax.devices()[0].device_kind, devices(self._mesh), jax.__version__]
        return {
            "model": self._fingerprint,
            "lossy": self._lossy_policies,
            "rounding": [self._engine.backend, *machine]
            if self._engine.sizes.config.deterministic
            else None,
            "page_size": self._memory.page_size,
            "kv_dtype": self._memory.pool_format.name,
        }

    def forget_weights(self) -> None:
        self._fingerprint = None

    def write(self, path: Path, exported: ExportedContext, provenance: dict[str, Any]) -> None:
        length, resident = len(exported.token_ids), exported.pages or PageContents({})
        arrays = pages.arrays(self._memory, length, exported.rows, resident)
        if exported.hidden is not None:
            arrays["hidden"] = exported.hidden[0]
        contents = {
            "tokens": exported.token_ids[exported.history.start :],
            "groups": pages.describe(exported.rows),
        } | provenance
        contents |= states.describe(exported)
        arrays |= states.arrays(exported)
        if past := exported.history.past:
            contents["past"] = pasts.describe(past)
            arrays |= pasts.arrays(past)
        if described := edits.describe(exported, self._memory.sparse):
            contents["edits"] = described
            arrays |= edits.arrays(exported)
        arrays = {name: array for name, array in arrays.items() if array.size}
        write_archive(path, "context", contents, arrays, self._mesh)

    @despite_savers
    def read(self, path: Path, provenance: dict[str, Any]) -> ExportedContext:
        """Returns a saved context. If the file's pages cannot be used, it has none."""
        with on_every_host(self._mesh, f"read {path}"):
            archive = open_archive(path, "context")
            with _reported_as_damage(archive):
                _check_match(archive, provenance)
                token_ids = self._token_ids(archive)
        archive.check_same_on_every_host(self._mesh)
        with self._loop.paused() as engine:
            with _reported_as_damage(archive):
                is_doubted = self._may_be_another_model(
                    archive, ours := provenance["model"]["computation"]
                )
            rows = engine.contexts.fresh_rows(len(token_ids))
            unseen = engine.contexts.empty_observation()
        with on_every_host(self._mesh, f"read {path}"), _reported_as_damage(archive):
            arrays = archive.arrays(self._most_bytes(archive, len(token_ids), (rows, unseen)))
            past = pasts.restore(self._memory, archive, arrays)
        history = History(past=self._page_past(archive, *past) if past else None)
        with on_every_host(self._mesh, f"read {path}"), _reported_as_damage(archive):
            would_differ = unscaled.add_scales(arrays, is_exact=provenance["rounding"] is not None)
            for group in self._memory.spec.groups if past else ():
                row = rows[group]
                rows[group] = pages.without_pages_behind_past(self._memory, archive, group, row)
            lossy = {*provenance["lossy"], *[GLOBAL] * pages.is_compressed(arrays)} & rows.keys()
            for group in lossy if token_ids else ():
                rows[group] = pages.saved_row(archive, arrays, group, rows[group])
            # Pages rounded another way would reach other prompts through the prefix cache.
            usable = provenance["rounding"] in (None, archive.contents.get("rounding"))
            rows, resident = (
                pages.restore(self._memory, archive, arrays, rows) if usable else (rows, None)
            )
            hidden = arrays["hidden"][None] if "hidden" in arrays else None
            plain = ExportedContext(token_ids, rows, resident, hidden, history)
            plain = states.restore(plain, archive, arrays, self._memory.spec)
            whole = edits.restore(plain, archive, arrays, self._engine, unseen)
            if (is_doubted or would_differ) and whole.history.can_replay:
                return whole._replace(pages=None)
            saved = archive.contents["model"].get("computation")
            if is_doubted and computation.were_traced_alike(saved, ours):
                raise _another_model(archive, _COMPUTES_ELSE)
            return whole

    @functools.cached_property
    def _lossy_policies(self) -> dict[str, str]:
        return {group: describe() for group, describe in self._descriptions.items()}

    def _page_past(self, archive: Archive, past: Past, stored: dict[int, Pool]) -> PagedPast:
        with self._loop.paused() as engine:
            try:
                return engine.contexts.page_past(past, stored)
            except ValueError as error:
                raise CheckpointError(
                    f"{archive.folder} cannot be restored here: {error}"
                ) from None

    def _may_be_another_model(self, archive: Archive, ours: Computation) -> bool:
        """Returns whether a model of the same config and weights may differ. Raises if it does."""
        if "computation" not in archive.contents["model"]:  # Earlier releases did not record it.
            return ours is not None
        if computation.is_same_program(saved := archive.contents["model"]["computation"], ours):
            return False
        if computation.is_another_model(saved, ours, self._engine.model):
            raise _another_model(archive, _COMPUTES_ELSE)
        return True

    def _token_ids(self, archive: Archive) -> list[int]:
        ids, vocab_size = list(archive.contents["tokens"]), self._memory.spec.vocab_size
        if not all(type(token) is int and 0 <= token < vocab_size for token in ids):
            raise ValueError("a token is outside the vocabulary")
        dropped, start = edits.dropped(archive), pasts.described(archive).length
        try:
            self._engine.sizes.check_fits(str(archive.folder), start + len(ids), dropped)
        except ValueError as error:
            raise OutOfPages(str(error)) from None
        return [IN_PAST] * start + ids

    def _most_bytes(self, archive: Archive, length: int, beside: Any) -> int:
        """Returns a bound on the size of a valid save of that length."""
        memory, past = self._memory, pasts.described(archive)
        if past.length:  # Beside the pages lies the past itself, and a bias and positions for both.
            length = 2 * (length + min(past.most_tokens, self._engine.sizes.max_len))
            heads = sum(layer.kv_heads for layer in memory.spec.layers)
            beside = (
                beside,
                jax.ShapeDtypeStruct((length + 2 * memory.page_size, heads, 3), "int32"),
            )
        whole = dict.fromkeys(memory.policies, -(-length // memory.page_size))
        per_token = 8 + len(edits.listed(archive))  # Its origins, and a bit in each mask.
        places = (
            per_token * math.prod(memory.spec.compressed_shape) * (length + 2 * memory.page_size)
        )
        others = places + count_bytes(beside) + 8 * MAX_WIDTH
        # Its own state, that of its past, and those of its snapshots with their outputs.
        copies = 2 + min(len(states.listed(archive)), MOST_SNAPSHOTS) if memory.spec.states else 0
        others += copies * (count_bytes(memory.spec.states) + 4 * MAX_WIDTH)
        return memory.pool_bytes(whole) * devices(self._mesh) + others


def _another_model(archive: Archive, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{archive.folder} was saved from another model: {cause}. Restore it with the model, "
        "dtype and overrides that saved it"
    )


@contextlib.contextmanager
def _reported_as_damage(archive: Archive) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
        raise damaged(archive.folder, repr(error)) from error


def _check_match(archive: Archive, provenance: dict[str, Any]) -> None:
    if cause := difference(archive.contents["model"], provenance["model"]):
        raise _another_model(archive, cause)
    if (theirs := archive.contents.get("lossy", {})) != provenance["lossy"]:
        raise CheckpointError(
            f"{archive.folder} was saved under the retention {theirs or 'of an exact policy'}, but "
            f"this LLM has {provenance['lossy'] or 'an exact one'}: use the same policy"
        )
    for name in ("page_size", "kv_dtype"):
        if (saved := archive.contents[name]) != provenance[name]:
            raise CheckpointError(
                f"{archive.folder} was saved with {name}={saved}, but this LLM has "
                f"{provenance[name]}: create it with that {name}"
            )
