"""The text model's tensors in one or several safetensors files."""

import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf.files import Files, as_damage
from jaxpaged.io.hf.gguf_names import check_not_only_ggufs
from jaxpaged.io.tensors import Tensors
from jaxpaged.models.weights.encoding import slabs
from jaxpaged.models.weights.forms import Shape

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
TABLE, HEAD = "embed_tokens.weight", "lm_head.weight"
# What text-only and multimodal checkpoints, and modules that hold one, put before a parameter.
_PREFIX = re.compile(r"^(?:base_model\.|model\.|language_model\.)+")
# Attributes under which PyTorch and its trainers keep a module that they wrap or compile.
_WRAPPER = re.compile(r"module|_orig_mod|_(?:\w+_wrapped|fpw|forward|original)_module")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})\.(?:gate|up|down)_proj\.weight")
# The decoder's tensors of all experts, and the projections of one expert that each joins.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class StoredTensor(NamedTuple):
    """One entry of a safetensors file's header."""

    path: Path
    key: str
    shape: Shape
    kind: str  # Such as "BF16".

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(FLOATS.get(self.kind, np.float32))

    def check_is_float(self) -> None:
        if self.kind not in FLOATS:
            raise CheckpointError(
                f"tensor {self.key} of {self.path} is quantised as {self.kind}: "
                "use a bfloat16, float16 or float32 checkpoint"
            )


def list_tensors(path: Path) -> list[StoredTensor]:
    with as_damage(path, SafetensorError, OSError), safe_open(path, "numpy") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118  (not a dict)
        return [
            StoredTensor(path=path, key=key, shape=tuple(x.get_shape()), kind=x.get_dtype())
            for key, x in slices.items()
        ]


def read_tensors(tensors: Iterable[StoredTensor], rows: slice = slice(None)) -> list[np.ndarray]:
    found = []
    for path, neighbours in itertools.groupby(tensors, lambda x: x.path):
        # The file is mapped anew each time, or every page read would stay in this process.
        with as_damage(path, SafetensorError, OSError), safe_open(path, "numpy") as file:
            for tensor in neighbours:
                tensor.check_is_float()
                found.append(file.get_slice(tensor.key)[rows])
    return found


def read_bytes(tensor: StoredTensor, rows: slice) -> np.ndarray:
    """Reads a tensor of quantised codes, whose kind the caller has checked."""
    with as_damage(tensor.path, SafetensorError, OSError), safe_open(tensor.path, "numpy") as file:
        return file.get_slice(tensor.key)[rows]


class SafetensorsSource:
    """A model's shards. Every file is checked before any tensor is read."""

    def __init__(self, files: Files, rename: Callable[[str], str]) -> None:
        self.stored: dict[str, StoredTensor] = {}
        for tensor in itertools.chain.from_iterable(map(list_tensors, _shards(files))):
            name = rename(_PREFIX.sub("", unwrapped(tensor.key)))
            if (other := self.stored.get(name, tensor).key) != tensor.key:
                raise named_twice(files.name, other, tensor.key)
            self.stored[name] = tensor
        self._stacks: dict[str, list[list[StoredTensor]]] = {}  # The parts of each expert.
        counts: dict[str, int] = {}
        for match in filter(None, map(_ONE_EXPERT.fullmatch, self.stored)):
            counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
        with as_damage(files.name):
            for (experts, count), stack in itertools.product(counts.items(), _STACKS):
                self._add_stack(experts, count, stack)

    def tensors(self, tied: bool) -> Tensors:
        if tied and HEAD in self.stored:  # The one matrix may be stored as the head alone.
            self.stored.setdefault(TABLE, self.stored[HEAD])
        shapes = {name: x.shape for name, x in self.stored.items()}
        encodings = {name: x.dtype for name, x in self.stored.items()}
        return Tensors(shapes=shapes, encodings=encodings, read=self.read)

    def read(self, name: str, rows: slice) -> np.ndarray:
        tensor = self.stored[name]
        if name not in self._stacks:
            return read_tensors([tensor], rows)[0]
        parts = read_tensors(itertools.chain(*self._stacks[name][rows]))
        return np.stack(parts, dtype=tensor.dtype).reshape(-1, *tensor.shape[1:])

    def has_own_head(self) -> bool:
        """Returns whether it stores a head that differs from its embedding table."""
        head, table = self.stored.get(HEAD), self.stored.get(TABLE)
        if not (head and table):
            return False
        if head.shape != table.shape or len(head.shape) != 2 or 0 in head.shape:
            return True
        pairs = (np.array(read_tensors([head, table], x), np.float32) for x in slabs(head.shape))
        return not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)

    def _add_stack(self, experts: str, count: int, stack: str) -> None:
        """Lists one tensor of all ``count`` experts, beside those of each."""
        name, parts, width = f"{experts}.{stack}", [], len(_STACKS[stack])
        for index in range(count):
            for key in (f"{experts}.{index}.{x}.weight" for x in _STACKS[stack]):
                if key not in self.stored:
                    raise ValueError(f"it has no tensor {key}")
                parts.append(part := self.stored[key])
                if len(part.shape) != 2 or part.shape != parts[0].shape:
                    raise ValueError(f"{key} has shape {part.shape}, unlike other experts")
        shape = count, width * part.shape[0], part.shape[1]
        kind = part.kind if all(x.kind == part.kind for x in parts) else "F32"
        self.stored[name] = part._replace(shape=shape, kind=kind)
        self._stacks[name] = [parts[i : i + width] for i in range(0, len(parts), width)]


def unwrapped(key: str) -> str:
    """Returns a tensor's name without the parts that a trainer's wrappers added."""
    return ".".join(part for part in key.split(".") if not _WRAPPER.fullmatch(part))


def named_twice(checkpoint: str, one: str, other: str) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint} has both {one} and {other}, which name one parameter: save only one"
    )


def needs_download(files: Files) -> bool:
    if not files.hub or files.is_here(SINGLE):
        return False
    return not files.is_here(INDEX) or not all(map(files.is_here, {*weight_map(files).values()}))


def _shards(files: Files) -> list[Path]:
    # With an index at hand the hub is not asked, so cached shards open whatever it answers.
    if (files.is_here(SINGLE) or not files.is_here(INDEX)) and (single := files.find(SINGLE)):
        return [single]
    if not files.find(INDEX):
        check_not_only_ggufs(files)
        remedy = "download the weights in the safetensors format"
        raise CheckpointError(f"{files.name} has neither {SINGLE} nor {INDEX}: {remedy}")
    return [files.require(name) for name in sorted({*weight_map(files).values()})]


def weight_map(files: Files) -> dict[str, str]:
    places = files.json(INDEX).get("weight_map")
    with as_damage(f"{files.name}/{INDEX}"):
        if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
            raise ValueError("weight_map must map tensors to file names")
    return places
