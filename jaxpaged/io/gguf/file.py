"""The GGUF container: its metadata, and its tensors a few rows at a time.

The header is read here because ``gguf.GGUFReader`` makes two arrays for every token, which takes
tens of seconds for Gemma's vocabulary, and because it trusts the counts that a file claims.
"""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf.files import as_damage, blaming, check_readable
from jaxpaged.io.hf.gguf_names import split_names
from jaxpaged.io.hf.source import FLOATS
from jaxpaged.models.settings import Settings
from jaxpaged.models.weights.forms import Encoding, Shape
from pallas_kernels.formats.blocks import BlockType, Quantised

# The most that a header may claim. Gemma 4's has about 16 MB and 1.3 million values.
MAX_HEADER_BYTES = 2**27
MAX_VALUES = 2**23  # in all its arrays together
MAX_KEYS = 2**14
MAX_TENSORS = 2**16
MAX_AXES = 4
MAX_PARTS = 1024

_UPGRADE = "upgrade the gguf package, or use another quantisation"


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where one tensor lies in a file, and how it is stored."""

    path: Path
    start: int
    shape: Shape  # in NumPy's order, which is the reverse of the file's
    type: GGMLQuantizationType

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))

    @property
    def encoding(self) -> Encoding:
        """Returns how it can be held, which is float32 if it has to be dequantized."""
        if len(self.shape) > 1 and self.type.name in BlockType.__members__:
            return BlockType[self.type.name]
        return np.dtype(FLOATS.get(self.type.name, np.float32))


class GGUFFile:
    """One file, or all the parts of a split one. Each is checked before any tensor is read."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.metadata, self.tensors = _read_header(path)
        with as_damage(path):
            count = Settings(self.metadata).size("split.count", 1, least=0, most=MAX_PARTS)
        if count > 1:
            headers = [_read_header(part) for part in _parts(path, count)]
            self.metadata = headers[0][0]
            self.tensors = {name: x for _, tensors in headers for name, x in tensors.items()}

    def read(self, name: str, rows: slice = slice(None)) -> Any:
        """Returns a range of the first axis, as blocks if a kernel reads them, or as float32."""
        tensor = self.tensors[name]
        path, kind, encoding = tensor.path, tensor.type, tensor.encoding
        is_vector = len(tensor.shape) == 1  # It is read as one row, whose blocks cannot be cut.
        count, *row = gguf.quant_shape_to_byte_shape((1,) * is_vector + tensor.shape, kind)
        first, stop, _ = (slice(None) if is_vector else rows).indices(count)
        size, offset = (stop - first) * math.prod(row), tensor.start + first * math.prod(row)
        with as_damage(path, OSError):  # If it were mapped, every page would stay in this process.
            data = np.fromfile(path, np.uint8, size, offset=offset).reshape(stop - first, *row)
        if isinstance(encoding, BlockType):
            return Quantised.from_bytes(data, encoding)
        problem = f"tensor {name} of {path} is stored as {kind.name}"
        with blaming(problem, _UPGRADE, NotImplementedError):
            values = gguf.dequantize(data, kind)
        return values[0, rows] if is_vector else values


def _parts(path: Path, count: int) -> list[Path]:
    parts = [path.with_name(name) for name in split_names(path.name)]
    if len(parts) != count:
        raise CheckpointError(
            f"{path} is one of {count} parts: name them like model-00001-of-{count:05}.gguf"
        )
    for part in parts:
        if not part.is_file():
            raise CheckpointError(f"{part} is missing: download all {count} parts to one folder")
    return parts


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    check_readable(path)
    with as_damage(path), path.open("rb") as file:
        return _Header(path, file).read()


class _Header:
    """Reads fields in order, and raises ``ValueError`` before it acts on an absurd count."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file = path, file
        self.file_size = os.fstat(file.fileno()).st_size
        self.bytes_left = min(self.file_size, MAX_HEADER_BYTES)
        self.values_left = MAX_VALUES

    def read(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if self._bytes(4) != b"GGUF":
            raise ValueError("it does not start as a GGUF file does")
        if (version := self._integer(4)) not in (2, 3):
            raise CheckpointError(
                f"{self.path} has GGUF version {version}: "
                "use a little-endian file of version 2 or 3"
            )
        tensor_count = self._count(8, MAX_TENSORS, "tensors")
        key_count = self._count(8, MAX_KEYS, "metadata keys")
        metadata = {self._string(): self._value() for _ in range(key_count)}
        tensors = {self._string(): self._tensor() for _ in range(tensor_count)}
        alignment = Settings(metadata).size("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        return metadata, self._placed(tensors, self.file.tell() + -self.file.tell() % alignment)

    def _placed(self, tensors: dict[str, Tensor], base: int) -> dict[str, Tensor]:
        """Makes offsets absolute, and refuses overlaps, which could fake a huge model."""
        placed, end = {}, base
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start):
            start = base + tensor.start
            if start < end:
                raise ValueError(f"tensor {name} overlaps another")
            if (end := start + tensor.nbytes) > self.file_size:
                raise ValueError(f"tensor {name} ends at byte {end} of {self.file_size}")
            placed[name] = dataclasses.replace(tensor, start=start)
        return placed

    def _tensor(self) -> Tensor:
        shape = tuple(self._integer(8) for _ in range(self._count(4, MAX_AXES, "axes")))[::-1]
        if not shape or 0 in shape:
            raise ValueError(f"a tensor has the shape {shape}")
        if (kind := self._integer(4)) not in gguf.GGML_QUANT_SIZES:
            raise CheckpointError(f"{self.path} has a tensor of unknown type {kind}: {_UPGRADE}")
        return Tensor(self.path, self._integer(8), shape, GGMLQuantizationType(kind))

    def _value(self) -> Any:
        kind = GGUFValueType(self._integer(4))
        if kind == GGUFValueType.ARRAY:
            kind = GGUFValueType(self._integer(4))
            count = self._count(8, self.values_left, "values in an array")
            self.values_left -= count
            return self._values(kind, count)
        [value] = self._values(kind, 1)
        # The shortest decimal of a float32 is what the converter was given: 1e-6, not 9.99999e-7.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind])
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype).tolist()

    def _string(self) -> str:
        return self._bytes(self._integer(8)).decode(errors="replace")

    def _count(self, size: int, most: int, what: str) -> int:
        if (count := self._integer(size)) > most:
            raise ValueError(f"it claims {count} {what}, and the limit is {most}")
        return count

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._bytes(size), "little")

    def _bytes(self, size: int) -> bytes:
        if size > self.bytes_left:
            raise ValueError(f"its header claims {size} bytes where {self.bytes_left} are left")
        self.bytes_left -= size
        return self.file.read(size)
