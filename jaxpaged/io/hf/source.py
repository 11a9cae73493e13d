"""The text model's tensors in one or several safetensors files."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf.files import Files, damaged
from jaxpaged.models.weights.encoding import slabs
from jaxpaged.models.weights.forms import Encoding, Shape

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
TABLE, HEAD = "embed_tokens.weight", "lm_head.weight"
# What text-only and multimodal checkpoints, and modules that hold one, put before a parameter.
_PREFIX = re.compile(r"^(?:base_model\.|model\.|language_model\.)+")
# Attributes under which PyTorch and its trainers keep a module that they wrap or compile.
_WRAPPER = re.compile(r"module|_orig_mod|_(?:\w+_wrapped|fpw|forward|original)_module")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})\.(?:gate|up|down)_proj\.weight")
# The decoder's tensors of all experts, and the projections of one expert that each joins.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class SafetensorsSource:
    """A ``TensorSource``. Every file is checked before any tensor is read."""

    def __init__(self, files: Files) -> None:
        self.name = files.name
        self.shapes: dict[str, Shape] = {}
        self.encodings: dict[str, Encoding] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in _shards(files):
            with open_safetensors(path) as file:
                for key in file.keys():  # noqa: SIM118  (it is not a dict)
                    name = _PREFIX.sub("", unwrapped(key))
                    if name in self._places and (other := self._places[name][1]) != key:
                        raise named_twice(self.name, other, key)
                    tensor = file.get_slice(key)
                    self.shapes[name] = tuple(tensor.get_shape())
                    self.encodings[name] = np.dtype(FLOATS.get(tensor.get_dtype(), np.float32))
                    self._places[name] = path, key
        self._stacks: dict[str, list[list[str]]] = {}  # For each expert, the names of its parts.
        counts: dict[str, int] = {}
        for match in filter(None, map(_ONE_EXPERT.fullmatch, self.shapes)):
            counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
        for (experts, count), stack in itertools.product(counts.items(), _STACKS):
            self._add_stack(experts, count, stack)

    def read(self, name: str, rows: slice) -> np.ndarray:
        if name not in self._stacks:
            [values] = self._read_each([name], rows)
            return values
        experts = self._stacks[name][rows]
        parts = self._read_each([part for expert in experts for part in expert], slice(None))
        stacked = np.stack(parts, dtype=np.float32 if len({x.dtype for x in parts}) > 1 else None)
        return stacked.reshape(len(experts), *self.shapes[name][1:])

    def has_own_head(self) -> bool:
        """Returns whether it stores a head that differs from its embedding table."""
        if HEAD not in self.shapes or TABLE not in self.shapes:
            return False
        if (shape := self.shapes[HEAD]) != self.shapes[TABLE] or len(shape) != 2 or 0 in shape:
            return True
        pairs = (self._read_each([HEAD, TABLE], rows) for rows in slabs(shape))
        return not all(
            np.array_equal(
                np.asarray(head, np.float32), np.asarray(table, np.float32), equal_nan=True
            )
            for head, table in pairs
        )

    def tie(self) -> None:
        """Uses the head as the embedding table, if only the head is stored."""
        if HEAD in self.shapes and TABLE not in self.shapes:
            self.shapes[TABLE], self.encodings[TABLE] = self.shapes[HEAD], self.encodings[HEAD]
            self._places[TABLE] = self._places[HEAD]

    def _read_each(self, names: list[str], rows: slice) -> list[np.ndarray]:
        found = []
        for path, places in itertools.groupby((self._places[x] for x in names), lambda x: x[0]):
            # The file is mapped anew each time, or every page read would stay in this process.
            with open_safetensors(path) as file:
                for _, key in places:
                    tensor = file.get_slice(key)
                    if tensor.get_dtype() not in FLOATS:
                        raise CheckpointError(
                            f"tensor {key} of {path} is quantised as {tensor.get_dtype()}: "
                            "use the model's bfloat16, float16 or float32 checkpoint"
                        )
                    found.append(tensor[rows])
        return found

    def _add_stack(self, experts: str, count: int, stack: str) -> None:
        """Lists one tensor of all ``count`` experts, in place of those of each."""
        name, shapes, encodings = f"{experts}.{stack}", set(), set()
        self._stacks[name] = []
        for index in range(count):
            parts = [f"{experts}.{index}.{projection}.weight" for projection in _STACKS[stack]]
            for part in parts:
                if part not in self.shapes:
                    raise damaged(self.name, f"it has no tensor {part}")
                shapes.add(shape := self.shapes.pop(part))
                encodings.add(self.encodings.pop(part))
                if len(shape) != 2 or len(shapes) > 1:
                    raise damaged(self.name, f"{part} has shape {shape}, unlike other experts")
            self._stacks[name].append(parts)
        self.shapes[name] = count, len(parts) * shape[0], shape[1]
        self.encodings[name] = encodings.pop() if len(encodings) == 1 else np.dtype(np.float32)


def unwrapped(key: str) -> str:
    """Returns a tensor's name without the parts that a trainer's wrappers added."""
    return ".".join(part for part in key.split(".") if not _WRAPPER.fullmatch(part))


def named_twice(checkpoint: str, one: str, other: str) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint} has both {one} and {other}, which name one parameter: save only one"
    )


def needs_download(files: Files) -> bool:
    if not files.hub or files.is_here(_SINGLE):
        return False
    return not files.is_here(_INDEX) or not all(map(files.is_here, _shard_names(files)))


def index_lists_head(files: Files) -> bool:
    """Returns whether the index of shards lists a head. It reads no weights."""
    return files.find(_INDEX) is not None and any(x.endswith(HEAD) for x in _weight_map(files))


def _shards(files: Files) -> list[Path]:
    # With an index at hand the hub is not asked, so cached shards open whatever it answers.
    if (files.is_here(_SINGLE) or not files.is_here(_INDEX)) and (single := files.find(_SINGLE)):
        return [single]
    if not files.find(_INDEX):
        raise files.missing(
            f"neither {_SINGLE} nor {_INDEX}", "download the weights, in the safetensors format"
        )
    return [files.require(name) for name in _shard_names(files)]


def _shard_names(files: Files) -> list[str]:
    return sorted(set(_weight_map(files).values()))


def _weight_map(files: Files) -> dict[str, str]:
    places = files.json(_INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
        raise damaged(f"{files.name}/{_INDEX}", "weight_map must map tensors to file names")
    return places


@contextlib.contextmanager
def open_safetensors(path: str | os.PathLike[str]) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise damaged(path, error) from error
