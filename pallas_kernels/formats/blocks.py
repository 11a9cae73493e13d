"""Matrices whose rows are quantised in blocks, laid out as GGUF files have them."""

import dataclasses
import enum
import math
from typing import Annotated, Any

import jax
import numpy as np
from jax import Array


class BlockType(enum.Enum):
    """GGUF's number for the type, and the weights and bytes in one block."""

    Q4_0 = 2, 32, 18
    Q4_1 = 3, 32, 20
    Q5_0 = 6, 32, 22
    Q5_1 = 7, 32, 24
    Q8_0 = 8, 32, 34
    Q2_K = 10, 256, 84
    Q3_K = 11, 256, 110
    Q4_K = 12, 256, 144
    Q5_K = 13, 256, 176
    Q6_K = 14, 256, 210
    IQ4_NL = 20, 32, 18
    IQ4_XS = 23, 256, 136

    def __init__(self, number: int, weights: int, nbytes: int) -> None:
        self.number, self.weights, self.nbytes = number, weights, nbytes

    def words_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of ``Quantised.words`` for a matrix of ``shape``."""
        return (*shape[:-1], shape[-1] // self.weights, self.nbytes // WORD.itemsize)


# Blocks are bits and not numbers. But `jax.grad` refuses an integer leaf before any code of ours
# runs, in words that name no remedy. Under a float type, a matmul can say what to do.
WORD = np.dtype(np.float16)

# What the four bits of the IQ4 types stand for.
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantised:
    """Stands for a float32 array of ``shape``. An index selects along the leading axes."""

    words: Annotated[Any, "... out blocks words"]
    kind: BlockType = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_bytes(
        cls, rows: Annotated[np.ndarray, "... out bytes"], kind: BlockType
    ) -> "Quantised":
        return cls(rows.reshape(*rows.shape[:-1], -1, kind.nbytes).view(WORD), kind)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-2], self.words.shape[-2] * self.kind.weights)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "Quantised":
        return self if rows is ... else Quantised(self.words[rows], self.kind)


Matrix = Array | Quantised


def is_quantised(x: object) -> bool:
    return isinstance(x, Quantised)


def array_of(matrix: Any) -> Any:
    """Returns the array that holds a matrix. It has the same leading axes."""
    return matrix.words if isinstance(matrix, Quantised) else matrix
