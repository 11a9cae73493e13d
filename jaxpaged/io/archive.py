"""A folder of arrays that is replaced atomically and verified when read. See docs/formats.md.

Orbax stores the arrays, but it deletes an old save before the new one exists and misses flipped
bits. So each save gets a subfolder of its own, and becomes current when one manifest is renamed.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpaged.errors import CheckpointError
from jaxpaged.sharding import from_each_host

MANIFEST = "jaxpaged.json"
VERSION = 1
MAX_MANIFEST_BYTES = 2**28
_ARRAYS = re.compile(r"arrays-[0-9a-f]{16}")


@dataclasses.dataclass(frozen=True)
class Archive:
    folder: Path
    contents: dict[str, Any]
    _arrays: str
    _files: dict[str, str]

    def arrays(self, most_bytes: int) -> dict[str, np.ndarray]:
        """Reads every array, once each file has passed its checksum."""
        import orbax.checkpoint as ocp

        if not self._files:
            return {}
        folder = self.folder / self._arrays
        try:
            if _checksums(folder) != self._files:
                raise ValueError("a file is missing, cut short or changed")
            with _checkpointer() as checkpointer:
                names = checkpointer.metadata(folder).item_metadata.tree
                claimed = sum(math.prod(x.shape) * x.dtype.itemsize for x in names.values())
                if claimed > most_bytes:
                    raise CheckpointError(
                        f"{self.folder} claims {claimed:,} bytes of arrays, over the limit of "
                        f"{most_bytes:,}: use another copy, or a machine with more memory"
                    )
                on_host = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
                return checkpointer.restore(folder, restore_args=on_host)
        except (OSError, ValueError) as error:
            raise damaged(self.folder, error) from error


def write_archive(
    path: str | os.PathLike[str],
    kind: str,
    contents: Mapping[str, Any],
    arrays: Mapping[str, Any],
    mesh: Mesh | None,
) -> None:
    """If ``mesh`` spans hosts, they all call this. The first writes, and the others wait for it."""
    with on_every_host(mesh, f"save {path}"):
        if mesh is None or mesh.devices.flat[0].process_index == jax.process_index():
            _write(path, kind, contents, arrays)


@contextlib.contextmanager
def on_every_host(mesh: Mesh | None, task: str) -> Iterator[None]:
    """If the block fails on one host, it fails on all, so that they stay in step."""
    done = False
    try:
        yield
        done = True
    finally:
        everywhere = from_each_host(done, mesh).all()
    if not everywhere:
        raise CheckpointError(f"another host could not {task}: see its error")


def _checkpointer() -> Any:
    """One that waits for no other host."""
    import orbax.checkpoint as ocp  # Slow to import.

    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _write(
    path: str | os.PathLike[str], kind: str, contents: Mapping[str, Any], arrays: Mapping[str, Any]
) -> None:
    folder = Path(path).expanduser().resolve()
    _check_replaceable(folder, kind)
    folder.mkdir(parents=True, exist_ok=True)
    data = folder / f"arrays-{secrets.token_hex(8)}"
    try:
        data.mkdir()
        if arrays:
            with _checkpointer() as checkpointer:
                checkpointer.save(data / "orbax", dict(arrays))
        body = {"arrays": data.name, "files": _checksums(data / "orbax"), "contents": contents}
        manifest = {"format": f"jaxpaged {kind}", "version": VERSION, **body}
        (data / MANIFEST).write_text(_dump(manifest | {"sha256": _digest(manifest)}))
        for file in filter(Path.is_file, data.rglob("*")):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
    except BaseException:
        shutil.rmtree(data, ignore_errors=True)
        raise
    os.replace(data / MANIFEST, folder / MANIFEST)
    for old in folder.iterdir():
        if _ARRAYS.fullmatch(old.name) and old != data:
            shutil.rmtree(old, ignore_errors=True)


def open_archive(path: str | os.PathLike[str], kind: str) -> Archive:
    folder = Path(path).expanduser().resolve()
    if not (folder / MANIFEST).is_file():
        raise CheckpointError(
            f"{folder} is not a saved {kind}, as it has no {MANIFEST}: check the path"
        )
    try:
        if (folder / MANIFEST).stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"{MANIFEST} is over the limit of {MAX_MANIFEST_BYTES:,} bytes")
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != f"jaxpaged {kind}":
            raise CheckpointError(
                f"{folder} holds a {manifest['format']}, not a {kind}: check the path"
            )
        if manifest["version"] > VERSION:
            raise CheckpointError(
                f"{folder} has format version {manifest['version']}, but this release reads up "
                f"to {VERSION}: upgrade jaxpaged"
            )
        if manifest.pop("sha256") != _digest(manifest) or not _ARRAYS.fullmatch(manifest["arrays"]):
            raise ValueError(f"{MANIFEST} fails its checksum")
        return Archive(
            folder, manifest["contents"], f"{manifest['arrays']}/orbax", manifest["files"]
        )
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(folder, error) from error


def damaged(folder: Path, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{folder} is damaged ({cause!s:.200}): use another copy, or save it again"
    )


def _check_replaceable(folder: Path, kind: str) -> None:
    """Ours are a save of this kind, an empty folder, and what an interrupted first save left."""
    if not folder.exists():
        return
    if (folder / MANIFEST).is_file():
        with (folder / MANIFEST).open("rb") as file:
            start = _dump({"format": f"jaxpaged {kind}"})[:-1].encode()
            if file.read(len(start)) == start:
                return
    elif folder.is_dir() and all(_ARRAYS.fullmatch(x.name) for x in folder.iterdir()):
        return
    raise CheckpointError(f"{folder} exists and is not a saved {kind}: choose another path")


def _checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    # File managers leave hidden files, such as .DS_Store, in any folder that they show.
    for path in filter(Path.is_file, sorted(folder.rglob("[!.]*"))):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        checksums[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return checksums


def _dump(value: Mapping[str, Any]) -> str:
    return json.dumps(value, separators=(",", ":"))


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(_dump(manifest).encode()).hexdigest()
