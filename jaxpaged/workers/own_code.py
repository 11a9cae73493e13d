"""Finds and carries the modules of a user's own, which the nodes of a cluster may not have."""

import importlib.abc
import importlib.machinery
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

_ON_EVERY_NODE = ("jaxpaged", "pallas_kernels", "__main__")


class SentSources(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """The source of some top-level modules, which a process that lacks them can import from."""

    def __init__(self, modules: Iterable[ModuleType]) -> None:
        names = {module.__name__ for module in modules}
        self._paths = {
            # A package need not have a file.
            name: getattr(module, "__file__", None) or f"{name}/__init__.py"
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] in names
        }
        files = [Path(x) for x in self._paths.values() if x.endswith(".py")]
        self._sources = {str(x): x.read_bytes() if x.exists() else b"" for x in files}

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:  # type: ignore[override]
        is_sent = self._paths.get(name) in self._sources
        return importlib.util.spec_from_loader(name, self) if is_sent else None

    def get_filename(self, name: str) -> str:
        return self._paths[name]

    def get_data(self, path: str) -> bytes:
        return self._sources[path]


def own_modules(named: Iterable[str]) -> list[ModuleType]:
    """Returns those of these top-level modules that are not installed, and any imported beside."""
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    top_level = {
        name: module
        for name, module in list(sys.modules.items())
        if "." not in name and name not in _ON_EVERY_NODE and isinstance(module, ModuleType)
    }
    folders = {_folder_of(top_level[name]) for name in named if name in top_level}
    folders -= {None, *(Path(folder).resolve() for folder in installed)}
    return [module for module in top_level.values() if _folder_of(module) in folders]


def _folder_of(module: ModuleType) -> Path | None:
    """Returns the folder that has a module's file, or a package's own folder."""
    places = [*vars(module).get("__path__", ()), vars(module).get("__file__")]
    return Path(places[0]).parent.resolve() if places[0] else None
