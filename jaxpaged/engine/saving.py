"""A saved context is its tokens, its resident pages in order, and what they are valid for."""

import os
from typing import Any

import numpy as np

from jaxpaged.cache.group import Held
from jaxpaged.cache.paged import Pool
from jaxpaged.engine.core import Engine
from jaxpaged.engine.runner import Runner
from jaxpaged.engine.store import Seq
from jaxpaged.errors import CheckpointError, OutOfPages
from jaxpaged.io.archive import Archive, damaged, open_archive, write_archive
from jaxpaged.io.fingerprint import difference


def save(runner: Runner, seq: Seq, path: str | os.PathLike[str]) -> None:
    groups: dict[str, Any] = {}
    arrays: dict[str, np.ndarray] = {}
    if seq.slot is not None:
        rows, pages = runner.unload(seq.slot)
        for name, row in rows.items():
            groups[name] = {"pages": row.logical[: row.size].tolist(), "floor": int(row.floor)}
        for layer, pool in pages.items():
            for part, array in pool._asdict().items():
                # The rest of the last page is what some other sequence left there.
                array[-1:, :, seq.length % array.shape[2] or array.shape[2] :] = 0
                if len(array):
                    arrays[f"{part}_{layer}"] = array
    contents = {"tokens": seq.tokens, "model": runner.fingerprint, "groups": groups}
    write_archive(path, "context", contents | _layout(runner), arrays)


def restore(engine: Engine, seq: Seq, path: str | os.PathLike[str]) -> None:
    """Fills an empty ``seq``. If the file lacks pages that this policy keeps, with tokens alone."""
    runner, archive = engine.runner, open_archive(path, "context")
    try:
        _check_match(runner, archive)
        tokens = _tokens(runner, archive)
        rows = runner.fresh_rows(len(tokens))
        _make_room(engine, archive, {name: int(row.size) for name, row in rows.items()})
        pages = _pages(runner, archive, rows)
    except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
        raise damaged(archive.folder, repr(error)) from error
    with engine.atomic():
        seq.tokens = tokens
        if tokens and pages is not None:
            runner.load(engine.store.seat(seq), len(tokens), rows, pages)
            seq.length = len(tokens)
            engine.store.offer(seq)


def _layout(runner: Runner) -> dict[str, Any]:
    needs = runner.sizes.needs
    return {"page_size": needs.page_size, "kv_dtype": needs.dtype.name}


def _check_match(runner: Runner, archive: Archive) -> None:
    if cause := difference(archive.contents["model"], runner.fingerprint):
        raise CheckpointError(
            f"{archive.folder} was saved from another model: {cause}. Restore it with the model, "
            "dtype and overrides that saved it"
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


def _pages(runner: Runner, archive: Archive, rows: dict[str, Held]) -> dict[int, Pool] | None:
    """The pages that ``rows`` list, or None if the file lacks one."""
    arrays, pages = archive.arrays(), {}
    for group, row in rows.items():
        saved = archive.contents["groups"].get(group, {"pages": []})["pages"]
        place = {page: index for index, page in enumerate(saved)}
        wanted = [place.get(page, -1) for page in row.logical[: row.size].tolist()]
        if -1 in wanted:
            return None
        for layer in runner.kv.spec.owners(group):
            like = runner.kv.pools[layer].keys
            empty = np.zeros((0, *like.shape[1:]), like.dtype)
            parts: list[Any] = [arrays.pop(f"{x}_{layer}", empty)[wanted] for x in Pool._fields]
            if any((x.shape[1:], x.dtype) != (like.shape[1:], like.dtype) for x in parts):
                raise ValueError(f"layer {layer} has the wrong shape or dtype")
            pages[layer] = Pool(*parts)
    return pages
