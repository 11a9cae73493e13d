"""A saved context is its tokens, its resident pages in order, and what they are valid for."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxpaged.cache.group import Held
from jaxpaged.cache.pages import Pool
from jaxpaged.engine.core import Engine
from jaxpaged.engine.runner import Runner
from jaxpaged.engine.store import Seq
from jaxpaged.errors import CheckpointError, OutOfPages
from jaxpaged.io.archive import Archive, damaged, on_every_host, open_archive, write_archive
from jaxpaged.io.fingerprint import difference
from jaxpaged.models.settings import MAX_WIDTH
from jaxpaged.sharding import devices
from pallas_kernels.ragged import NOWHERE


def save(runner: Runner, seq: Seq, path: str | os.PathLike[str]) -> None:
    groups: dict[str, Any] = {}
    arrays: dict[str, np.ndarray] = {}
    if seq.slot is not None:
        rows, pages = runner.unload(seq.slot)
        for name, row in rows.items():
            groups[name] = {"pages": row.logical[: row.size].tolist(), "floor": int(row.floor)}
            for index, leaf in enumerate(jax.tree.leaves(row.state)):
                if leaf.size:
                    arrays[f"state_{name}_{index}"] = leaf
        for layer, pool in pages.items():
            for part, array in pool._asdict().items():
                # The rest of the last page is what some other sequence left there.
                array[-1:, :, seq.length % array.shape[2] or array.shape[2] :] = 0
                if len(array):
                    arrays[f"{part}_{layer}"] = array
    contents: dict[str, Any] = {"tokens": seq.tokens, "model": runner.fingerprint, "groups": groups}
    contents |= {"lossy": runner.lossy_policies, "rounding": _rounding(runner)}
    if seq.hidden is not None:
        arrays["hidden"] = seq.hidden
    write_archive(path, "context", contents | _layout(runner), arrays, runner.kv.spec.mesh)


def restore(engine: Engine, seq: Seq, path: str | os.PathLike[str]) -> None:
    """Fills an empty ``seq``: with tokens alone, if the file's pages will not do."""
    runner, mesh = engine.runner, engine.runner.kv.spec.mesh
    fingerprint = runner.fingerprint
    with on_every_host(mesh, f"read {path}"):
        archive = open_archive(path, "context")
        with _blaming(archive):
            _check_match(runner, archive, fingerprint)
            tokens = _tokens(runner, archive)
    rows = runner.fresh_rows(len(tokens))
    with on_every_host(mesh, f"read {path}"), _blaming(archive):
        arrays = archive.arrays(_most_bytes(runner, len(tokens)))
        for group in runner.lossy_policies if tokens else ():
            rows[group] = _saved_row(runner, archive, arrays, group)
        # Pages that were rounded another way would reach other prompts through the prefix cache.
        usable = not runner.deterministic or archive.contents.get("rounding") == _rounding(runner)
        pages = _pages(runner, archive, arrays, rows) if usable else None
    _make_room(engine, archive, {name: int(row.size) for name, row in rows.items()})
    with engine.atomic():
        seq.tokens = tokens
        if tokens and pages is not None:
            runner.load(engine.store.seat(seq), len(tokens), rows, pages)
            seq.length, seq.hidden = len(tokens), arrays.get("hidden")
            engine.store.offer(seq)


@contextlib.contextmanager
def _blaming(archive: Archive) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
        raise damaged(archive.folder, repr(error)) from error


def _rounding(runner: Runner) -> list[Any] | None:
    """What the last bits of a deterministic engine's pages depend on."""
    machine = [jax.devices()[0].device_kind, devices(runner.kv.spec.mesh), jax.__version__]
    return [runner.backend, *machine] if runner.deterministic else None


def _most_bytes(runner: Runner, length: int) -> int:
    """Every page of every group, the policies' states, and one output of the model."""
    needs, groups = runner.sizes.needs, runner.kv.table.groups
    states = sum(x.nbytes for g in groups.values() for x in jax.tree.leaves(g.held.state))
    pages = dict.fromkeys(groups, -(-length // needs.page_size))
    return needs.bytes(pages) * devices(needs.spec.mesh) + states + 4 * MAX_WIDTH


def _layout(runner: Runner) -> dict[str, Any]:
    needs = runner.sizes.needs
    return {"page_size": needs.page_size, "kv_dtype": needs.dtype.name}


def _saved_row(runner: Runner, archive: Archive, arrays: dict[str, Any], group: str) -> Held:
    """What a lossy policy held. Unlike an exact one's, it does not follow from the length."""
    saved, table = archive.contents["groups"][group], runner.kv.table.groups[group]
    logical: Any = np.full(table.width, NOWHERE, np.int32)
    logical[: len(saved["pages"])] = saved["pages"]
    leaves, tree = jax.tree.flatten(table.held.state)
    state = [
        np.reshape(arrays[f"state_{group}_{i}"] if x.size else [], x.shape[1:]).astype(x.dtype)
        for i, x in enumerate(leaves)
    ]
    size, floor = np.array([len(saved["pages"]), saved["floor"]], np.int32)
    return Held(logical, logical, size, floor, jax.tree.unflatten(tree, state))


def _check_match(runner: Runner, archive: Archive, fingerprint: dict[str, Any]) -> None:
    if cause := difference(archive.contents["model"], fingerprint):
        raise CheckpointError(
            f"{archive.folder} was saved from another model: {cause}. Restore it with the model, "
            "dtype and overrides that saved it"
        )
    if (theirs := archive.contents.get("lossy", {})) != runner.lossy_policies:
        raise CheckpointError(
            f"{archive.folder} was saved under the retention {theirs or 'of an exact policy'}, but "
            f"this LLM has {runner.lossy_policies or 'an exact one'}: use the same policy"
        )
    for name, ours in _layout(runner).items():
        if (saved := archive.contents[name]) != ours:
            raise CheckpointError(
                f"{archive.folder} was saved with {name}={saved}, but this LLM has {ours}: "
                f"create it with that {name}"
            )


def _tokens(runner: Runner, archive: Archive) -> list[int]:
    tokens = list(archive.contents["tokens"])
    if not all(type(token) is int and 0 <= token < runner.kv.spec.vocab_size for token in tokens):
        raise ValueError("a token is outside the vocabulary")
    try:
        runner.sizes.check_fits(str(archive.folder), len(tokens))
    except ValueError as error:
        raise OutOfPages(str(error)) from None
    return tokens


def _make_room(engine: Engine, archive: Archive, sizes: dict[str, int]) -> None:
    for group, size in sizes.items():
        with engine.atomic():
            engine.scheduler.make_room(group, size)
        if size > (free := engine.runner.ledger.free[group]):
            raise OutOfPages(
                f"{archive.folder} needs {size:,} {group} pages, but only {free:,} are free: "
                "close some contexts, or raise kv_memory or num_pages"
            )


def _pages(
    runner: Runner, archive: Archive, arrays: dict[str, Any], rows: dict[str, Held]
) -> dict[int, Pool] | None:
    """The pages that ``rows`` list, or None if the file lacks one."""
    pages = {}
    for group, row in rows.items():
        saved = archive.contents["groups"].get(group, {"pages": []})["pages"]
        place = {page: index for index, page in enumerate(saved)}
        wanted = [place.get(page, -1) for page in row.logical[: row.size].tolist()]
        if -1 in wanted:
            return None
        for layer in runner.kv.spec.owners(group):
            spec, needs = runner.kv.spec.layers[layer], runner.sizes.needs
            empty = np.zeros((0, spec.kv_heads, needs.page_size, spec.head_dim), needs.dtype)
            parts: list[Any] = [arrays.pop(f"{x}_{layer}", empty)[wanted] for x in Pool._fields]
            if any((x.shape[1:], x.dtype) != (empty.shape[1:], empty.dtype) for x in parts):
                raise ValueError(f"layer {layer} has the wrong shape or dtype")
            pages[layer] = Pool(*parts)
    return pages
