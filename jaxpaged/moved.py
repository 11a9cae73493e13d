"""Old names of modules. A pickle names each class by the module that held it at the time."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "jaxpaged.batch": "jaxpaged.models.batch",
    "jaxpaged.cache.lossy": "jaxpaged.cache.policies.lossy",
    "jaxpaged.cache.retention": "jaxpaged.cache.policies.retention",
    "jaxpaged.engine.outputs": "jaxpaged.api.outputs",
    "jaxpaged.io.tokenizer": "jaxpaged.text.tokenizer",
    "jaxpaged.params": "jaxpaged.sampling.params",
}


class MovedModules:
    """For ``sys.meta_path``: importing an old name gives the module itself."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        # Any object with these methods is a loader, and importlib.abc is slow to import.
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
