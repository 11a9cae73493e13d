"""Compiles the native CPU kernels as the package is built."""

import runpy
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = "pallas_kernels/native"


class NativeKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Run by its path, since importing the package would need all of JAX.
        script = runpy.run_path(f"{self.root}/{NATIVE}/build.py")
        headers = Path(find_spec("jaxlib").origin).with_name("include")
        if version == "editable":
            script["build"](script["FOLDER"], headers)
            return
        self._folder = tempfile.TemporaryDirectory()
        script["build"](Path(self._folder.name), headers)
        build_data["force_include"][self._folder.name] = f"{NATIVE}/lib"
        # The libraries do not use Python's C interface, so one wheel serves every Python.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
