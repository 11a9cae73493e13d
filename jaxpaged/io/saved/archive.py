"""A folder of arrays that is replaced atomically and verified when read. See docs/formats.md.

Orbax stores the arrays, but it deletes an old save before the new one exists and misses flipped
bits. So each save gets a subfolder of its own, and becomes current when one manifest is renamed.
Savers take turns under a lock. A reader takes none, and starts again if a saver overtakes it.
"""

import contextlib
import dataclasses
import errno
import functools
import hashlib
import json
import math
import os
import re
import secrets
import shutil
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpaged.device.sharding import from_each_host
from jaxpaged.errors import CheckpointError
from jaxpaged.io.saved.arrays import list_arrays, read_arrays, write_arrays

MANIFEST = "jaxpaged.json"
VERSION = 3  # Of every save that is written. Lower versions are read too.
MAX_MANIFEST_BYTES = 2**28
_LOCK = ".jaxpaged.lock"
_ARRAYS = re.compile(r"arrays-[0-9a-f]{16}")
# What file browsers leave in any folder that they show.
_LITTER = re.compile(
    r"\._.*|\.DS_Store|\.localized|\.directory|\.ipynb_checkpoints|Icon\r|@eaDir"
    r"|(eh)?thumbs\.db|desktop\.ini",
    re.IGNORECASE | re.DOTALL,
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MOST_READS = 100

P = ParamSpec("P")
T = TypeVar("T")


class Replaced(CheckpointError):
    """Another save took the place of one that was being read."""


@dataclasses.dataclass(frozen=True)
class Archive:
    """A save whose manifest has been read and verified."""

    folder: Path
    kind: str
    contents: dict[str, Any]
    _subfolder: str
    _files: dict[str, str]

    def check_same_on_every_host(self, mesh: Mesh | None) -> None:
        names = from_each_host(np.frombuffer(self._subfolder.encode(), np.uint8), mesh)
        if len(np.unique(names.reshape(-1, len(self._subfolder)), axis=0)) > 1:
            raise Replaced(f"the hosts see different saves at {self.folder}: use a shared folder")

    def dtypes(self) -> dict[str, np.dtype]:
        """Returns each array's dtype, without reading or verifying the arrays."""
        with self._reading() as folder:
            return {name: np.dtype(x.dtype) for name, x in list_arrays(folder).items()}

    def arrays(self, most_bytes: int) -> dict[str, np.ndarray]:
        """Reads every array, once each file has passed its checksum."""
        if not self._files:
            return {}
        with self._reading() as folder:
            if _checksums(folder) != {k: x for k, x in self._files.items() if _is_data(Path(k))}:
                raise ValueError("a file is missing, cut short or changed")
            listed = list_arrays(folder)
            claimed = sum(math.prod(x.shape) * x.dtype.itemsize for x in listed.values())
            if claimed > most_bytes:
                raise CheckpointError(
                    f"{self.folder} claims {claimed:,} bytes of arrays, over the limit of "
                    f"{most_bytes:,}: use another copy, or a machine with more memory"
                )
            return read_arrays(folder, list(listed))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Path]:
        try:
            yield self.folder / self._subfolder / "orbax"
        except Exception as error:  # Orbax raises a bare one, too.
            self._check_current()
            if isinstance(error, CheckpointError | MemoryError):
                raise
            raise damaged(self.folder, error) from error
        self._check_current()  # A chunk that was removed meanwhile may have been read as zeros.

    def _check_current(self) -> None:
        if open_archive(self.folder, self.kind)._subfolder != self._subfolder:
            raise Replaced(f"{self.folder} keeps being saved again as it is read: try again later")


def despite_savers(read: Callable[P, T]) -> Callable[P, T]:
    """Makes a function start again whenever the save that it reads is replaced."""

    @functools.wraps(read)
    def reread(*arguments: P.args, **options: P.kwargs) -> T:
        for _ in range(_MOST_READS - 1):
            with contextlib.suppress(Replaced):
                return read(*arguments, **options)
        return read(*arguments, **options)

    return reread


def write_archive(
    path: str | os.PathLike[str],
    kind: str,
    contents: Mapping[str, Any],
    arrays: Mapping[str, Any],
    mesh: Mesh | None,
) -> None:
    """Writes a save, which atomically replaces any earlier one of this ``kind`` at ``path``.

    If ``mesh`` spans hosts, they all call this. The first writes, and the others wait for it.
    """
    from filelock import FileLock  # Slow to import.

    folder = _resolved(path)
    with on_every_host(mesh, f"save {path}"), _naming_the_cause(folder):
        if mesh is None or mesh.devices.flat[0].process_index == jax.process_index():
            _check_replaceable(folder, kind)  # Not even a lock goes into a folder that is not ours.
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / _LOCK):
                _check_replaceable(folder, kind)
                _write(folder, kind, contents, arrays)


@contextlib.contextmanager
def on_every_host(mesh: Mesh | None, task: str) -> Iterator[None]:
    """Makes a block that fails on one host fail on all, so that they stay in step."""
    done = replaced = False
    try:
        yield
        done = True
    except Replaced:
        replaced = True
        raise
    finally:
        hosts = from_each_host(np.array([done, replaced]), mesh).reshape(-1, 2)
        if (done or replaced) and not hosts.any(axis=1).all():
            raise CheckpointError(f"another host could not {task}: see its error")
    if hosts[:, 1].any():
        raise Replaced(f"another host could not {task}, which keeps being saved: try again later")


@contextlib.contextmanager
def _naming_the_cause(folder: Path) -> Iterator[None]:
    """Turns TensorStore's long ``ValueError`` for a full disk into a short ``OSError``."""
    try:
        yield
    except Exception as error:
        said = "".join(traceback.format_exception(error))
        if not (code := next((x for x in _NO_ROOM if os.strerror(x) in said), None)):
            raise
        raise OSError(
            code,
            f"{os.strerror(code)}, so {folder} was not saved and any earlier save there is kept: "
            "free some space, or choose another path",
        ) from None


def _write(folder: Path, kind: str, contents: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    data = folder / f"arrays-{secrets.token_hex(8)}"
    try:
        data.mkdir()
        if arrays:
            write_arrays(data / "orbax", arrays)
        files = _checksums(data / "orbax")
        body = {"arrays": data.name, "files": files, "contents": contents}
        manifest = {"format": f"jaxpaged {kind}", "version": VERSION, **body}
        (data / MANIFEST).write_text(_dump(manifest | {"sha256": _digest(manifest)}))
        for path in (data / MANIFEST, *(data / "orbax" / name for name in files)):
            with path.open("rb+") as written:
                os.fsync(written.fileno())
    except BaseException:
        shutil.rmtree(data, ignore_errors=True)
        raise
    os.replace(data / MANIFEST, folder / MANIFEST)
    for old in folder.iterdir():
        if _ARRAYS.fullmatch(old.name) and old != data:
            shutil.rmtree(old, ignore_errors=True)


def open_archive(path: str | os.PathLike[str], kind: str) -> Archive:
    folder = _resolved(path)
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
        return Archive(folder, kind, manifest["contents"], manifest["arrays"], manifest["files"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(folder, error) from error


def damaged(folder: Path, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{folder} is damaged ({cause!s:.200}): use another copy, or save it again"
    )


def _resolved(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path)).resolve()  # Unlike Path's, it takes a name like ~draft.


def _check_replaceable(folder: Path, kind: str) -> None:
    """Raises unless the path is new, empty, a save of this kind or an interrupted save."""
    if not folder.exists():
        return
    names = os.listdir(folder) if folder.is_dir() else [MANIFEST]  # First, as a saver may finish.
    if (folder / MANIFEST).is_file():
        with (folder / MANIFEST).open("rb") as file:
            start = _dump({"format": f"jaxpaged {kind}"})[:-1].encode()
            if file.read(len(start)) == start:
                return
    elif all(x == _LOCK or _ARRAYS.fullmatch(x) or _LITTER.fullmatch(x) for x in names):
        return
    raise CheckpointError(f"{folder} exists and is not a saved {kind}: choose another path")


def _checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    for path in sorted(folder.rglob("*")):
        if _is_data(name := path.relative_to(folder)) and path.is_file():
            with path.open("rb") as file:
                checksums[name.as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums


def _is_data(name: Path) -> bool:
    return not any(part.startswith(".") or _LITTER.fullmatch(part) for part in name.parts)


def _dump(value: Mapping[str, Any]) -> str:
    return json.dumps(value, separators=(",", ":"))


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(_dump(manifest).encode()).hexdigest()
