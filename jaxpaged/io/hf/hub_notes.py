"""What the hub has said of a commit's files, kept in its cache for when it cannot be asked."""

import contextlib
import json
from pathlib import Path


class HubNotes:
    """A commit never changes, so no note expires. They are held until ``settle`` names it."""

    def __init__(self) -> None:
        self.names: list[str] | None = None  # Of every file, once the hub has listed them.
        self._absent: set[str] = set()
        self._places: tuple[Path, Path] | None = None

    def settle(self, snapshot: Path) -> None:
        """Reads the notes on the commit that is cached in this folder, and adds those held."""
        if self._places:
            return
        cache, commit = snapshot.parents[1], snapshot.name
        self._places = cache / ".jaxpaged_absent" / commit, cache / ".jaxpaged_files" / commit
        for name in self._absent:
            self.note_absence(name)
        if self.names is not None:
            self.note_names(self.names)
        with contextlib.suppress(OSError, ValueError):  # None yet, or one that was cut short.
            self.names = json.loads(self._places[1].read_text())

    def is_absent(self, name: str) -> bool:
        return name in self._absent or bool(self._places and (self._places[0] / name).is_file())

    def note_absence(self, name: str) -> None:
        """The library keeps no such note of a mirror's answer."""
        self._absent.add(name)
        if self._places:
            _write(self._places[0] / name, "")

    def note_names(self, names: list[str]) -> None:
        self.names = names
        if self._places:
            _write(self._places[1], json.dumps(names))


def _write(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # The cache may be read-only.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
