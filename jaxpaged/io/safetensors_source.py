"""The text model's tensors in one or several safetensors files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import safetensors

from jaxpaged.errors import CheckpointError
from jaxpaged.io.files import Files, damaged
from jaxpaged.models.weights import Shape

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")
# What text-only and multimodal checkpoints put before a parameter's path, longest first.
_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.", "")


class SafetensorsSource:
    """A ``TensorSource``. Every file is checked before any tensor is read."""

    def __init__(self, files: Files) -> None:
        self.name = files.name
        self.shapes: dict[str, Shape] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in _shards(files):
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118  (it is not a dict)
                    name = key.removeprefix(next(filter(key.startswith, _PREFIXES)))
                    self.shapes[name] = tuple(file.get_slice(key).get_shape())
                    self._places[name] = path, key

    def read(self, name: str, rows: slice) -> np.ndarray:
        path, key = self._places[name]
        # The file is mapped anew each time, or every page read would stay in this process.
        with _open(path) as file:
            tensor = file.get_slice(key)
            if tensor.get_dtype() not in _FLOATS:
                raise CheckpointError(
                    f"tensor {key} of {path} is quantised as {tensor.get_dtype()}: "
                    "use the model's bfloat16, float16 or float32 checkpoint"
                )
            return tensor[rows]


def _shards(files: Files) -> list[Path]:
    if single := files.find(_SINGLE):
        return [single]
    if not files.find(_INDEX):
        raise files.missing(
            f"neither {_SINGLE} nor {_INDEX}", "download the weights, in the safetensors format"
        )
    places = files.json(_INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
        raise damaged(f"{files.name}/{_INDEX}", "weight_map must map tensors to file names")
    return [files.require(name) for name in sorted(set(places.values()))]


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise damaged(path, error) from error
