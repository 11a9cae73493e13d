"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from jaxpaged.errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LFS_POINTER = b"version https://git-lfs"


class Files:
    """Finds files by name. From the hub, it downloads only those that are asked for."""

    def __init__(self, path: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(path)
        self.folder = Path(os.path.expanduser(path))
        self.hub = None
        if self.name and os.path.isdir(self.folder):
            return
        if os.path.exists(self.name):
            raise CheckpointError(f"{self.name} is a file: give a model's folder, or a .gguf file")
        if not _HUB_ID.fullmatch(self.name):
            raise CheckpointError(
                f"there is no folder {self.name!r}: give a checkpoint folder, "
                "or a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        from jaxpaged.io.hf.hub import HubRepo  # huggingface_hub is slow to import

        self.hub = HubRepo(self.name, revision)

    def find(self, name: str) -> Path | None:
        """Returns the file's path, or None if the checkpoint has no such file."""
        if PureWindowsPath(name).anchor or "\\" in name or ".." in PurePosixPath(name).parts:
            raise CheckpointError(
                f"{self.name} names {name!r}, which is outside its folder: use another checkpoint"
            )
        path = self.hub.fetch(name) if self.hub else self.folder / name
        if path is None or not os.path.isfile(path):
            return None
        check_readable(path)
        return path

    def has(self, name: str) -> bool:
        """Returns whether the checkpoint has the file, without downloading it."""
        return self.hub.has(name) if self.hub else self.is_here(name)

    def cannot_tell(self, name: str) -> bool:
        """Returns whether this is an offline cache that knows nothing of the file.

        A loader may then go on without it, but only where that cannot silently change a result.
        """
        return self.hub is not None and self.hub.cannot_tell(name)

    def is_here(self, name: str) -> bool:
        """Returns whether the file is in the folder or the cache, without asking the hub."""
        return self.hub.is_cached(name) if self.hub else os.path.isfile(self.folder / name)

    def require(self, name: str, remedy: str = "check the path, or download it again") -> Path:
        if path := self.find(name):
            return path
        raise CheckpointError(f"{self.name} has no {name!r}: {remedy}")

    def text(self, name: str) -> str | None:
        path = self.find(name)
        with blaming(f"{self.name}/{name} is not UTF-8", "download it again"):
            return path.read_text("utf-8-sig") if path else None

    def json(self, name: str) -> dict[str, Any]:
        """Returns the object in a JSON file, or an empty one if there is no such file."""
        text = self.text(name)
        with as_damage(f"{self.name}/{name}"):
            if not isinstance(value := {} if text is None else json.loads(text), dict):
                raise ValueError("it must hold a JSON object")
        return value


def check_readable(path: Path) -> None:
    with blaming(f"cannot read {path}", "check its permissions", OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CheckpointError(f"{path} is only a Git LFS pointer: run `git lfs pull` there")


@contextlib.contextmanager
def blaming(problem: str, remedy: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns a parser's ``ValueError``, or one of ``errors``, into a ``CheckpointError``."""
    caught: tuple[type[Exception], ...] = (ValueError, RecursionError, *errors)
    try:
        yield
    except caught as error:
        cause = " ".join(str(error).split())
        raise CheckpointError(f"{problem} ({cause:.500}): {remedy}") from error


def as_damage(file: object, *errors: type[Exception]) -> contextlib.AbstractContextManager[None]:
    return blaming(f"{file} is damaged or truncated", "download it again", *errors)
