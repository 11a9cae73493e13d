"""Finds the modules of a user's own, which the nodes of a cluster may not have."""

import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

_ON_EVERY_NODE = ("jaxpaged", "pallas_kernels", "__main__")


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
