"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import os
import re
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
            raise CheckpointError(
                f"{self.name} is a file: give the folder that holds its config, or a .gguf model"
            )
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

    def is_here(self, name: str) -> bool:
        """Returns whether the file is in the folder or the cache, without asking the hub."""
        return self.hub.is_cached(name) if self.hub else os.path.isfile(self.folder / name)

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise self.missing(f"no {name!r}", "check the path, or download the checkpoint again")

    def missing(self, what: str, remedy: str) -> CheckpointError:
        return CheckpointError(f"{self.name} has {what}: {remedy}")

    def text(self, name: str) -> str | None:
        path = self.find(name)
        try:
            return path.read_text("utf-8-sig") if path else None
        except UnicodeDecodeError as error:
            raise damaged(path, "it is not UTF-8") from error

    def json(self, name: str) -> dict[str, Any]:
        """Returns the object in a JSON file, or an empty one if there is no such file."""
        text = self.text(name)
        try:
            value = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise damaged(f"{self.name}/{name}", error) from error
        if not isinstance(value, dict):
            raise damaged(f"{self.name}/{name}", "it must hold a JSON object")
        return value


def check_readable(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise CheckpointError(
            f"cannot read {path} ({error.strerror}): check its permissions"
        ) from error
    if start == _LFS_POINTER:
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` there"
        )


def damaged(file: object, cause: object) -> CheckpointError:
    cause = " ".join(str(cause).split())[:300]
    return CheckpointError(f"{file} is damaged or truncated ({cause}): download it again")
