"""A saved context is its tokens, its resident pages in order, and what they are valid for."""

import os
from typing import Any

import jax
import numpy as np

from jaxpaged.cache.allocator import NOWHERE
from jaxpaged.cache.group import Held
from jaxpaged.cache.pages import Pool
from jaxpaged.engine.core import Engine
from jaxpaged.engine.runner import Runner
from jaxpaged.engine.store import Seq
from jaxpaged.errors import CheckpointError, OutOfPages
from jaxpaged.io.archive import Archive, damaged, open_archive, write_archive
from jaxpaged.io.fingerprint import describe_policy, difference
from jaxpaged.sharding import devices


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
    contents = {"tokens": seq.tokens, "model": runner.fingerprint, "groups": groups}
    contents["lossy"] = _lossy(runner)
    write_archive(path, "context", contents | _layout(runner), arrays, runner.kv.spec.mesh)


def restore(engine: Engine, seq: Seq, path: str | os.PathLike[str]) -> None:
    """Fills an empty ``seq``. If the file lacks pages that this policy keeps, with tokens alone."""
    runner, archive = engine.runner, open_archive(path, "context")
    try:
        _check_match(runner, archive)
        tokens = _tokens(runner, archive)
        arrays, rows = (
            archive.arrays(_most_bytes(runner, len(tokens))),
            runner.fresh_rows(len(tokens)),
        )
        for group in _lossy(runner) if tokens else ():
            rows[group] = _saved_row(runner, archive, arrays, group)
        _make_room(engine, archive, {name: int(row.size) for name, row in rows.items()})
        pages = _pages(runner, archive, arrays, rows)
    except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
        raise damaged(archive.folder, repr(error)) from error
    with engine.atomic():
        seq.tokens = tokens
        if tokens and pages is not None:
            runner.load(engine.store.seat(seq), len(tokens), rows, pages)
            seq.length = len(tokens)
            engine.store.offer(seq)


def _most_bytes(runner: Runner, length: int) -> int:
    """Every page of every group, and the policies' states."""
    needs, groups = runner.sizes.needs, runner.kv.table.groups
    states = sum(x.nbytes for g in groups.values() for x in jax.tree.leaves(g.held.state))
    pages = dict.fromkeys(groups, -(-length // needs.page_size))
    return needs.bytes(pages) * devices(needs.spec.mesh) + states


def _layout(runner: Runner) -> dict[str, Any]:
    needs = runner.sizes.needs
    return {"page_size": needs.page_size, "kv_dtype": needs.dtype.name}


def _lossy(runner: Runner) -> dict[str, str]:
    policies = runner.sizes.needs.policies.items()
    return {group: describe_policy(policy) for group, policy in policies if policy.interval}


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


def _check_match(runner: Runner, archive: Archive) -> None:
    if cause := difference(archive.contents["model"], runner.fingerprint):
        raise CheckpointError(
            f"{archive.folder} was saved from another model: {cause}. Restore it with the model, "
            "dtype and overrides that saved it"
        )
    if (theirs := archive.contents.get("lossy", {})) != _lossy(runner):
        raise CheckpointError(
            f"{archive.folder} was saved under the retention {theirs or 'of an exact policy'}, but "
            f"this LLM has {_lossy(runner) or 'an exact one'}: restore it under the same policy"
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
