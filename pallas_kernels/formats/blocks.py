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
    MXFP4 = 39, 32, 17

    def __init__(self, number: int, weights: int, nbytes: int) -> None:
        self.number, self.weights, self.nbytes = number, weights, nbytes

    def words_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of ``Quantised.words`` for a matrix of ``shape``.

        Its last axis is a run of blocks: one, or two if a block has an odd number of bytes. A row
        that has an odd number of those is a single run, with one spare byte at its end.
        """
        blocks = shape[-1] // self.weights
        run = 1 if self.nbytes % 2 == 0 else 2 if blocks % 2 == 0 else blocks
        return (*shape[:-1], blocks // run, math.ceil(run * self.nbytes / WORD.itemsize))


# Blocks are bits and not numbers. But `jax.grad` refuses an integer leaf before any code of ours
# runs, in words that name no remedy. Under a float type, a matmul can say what to do.
WORD = np.dtype(np.float16)

# What the four bits of the IQ4 types stand for.
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# And those of MXFP4, which are a sign, two bits of exponent and one of mantissa.
MXFP4_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantised:
    """Stands for a float32 array of ``shape``. An index selects along the leading axes."""

    words: Annotated[Any, "... out runs words"]
    kind: BlockType = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_bytes(
        cls, rows: Annotated[np.ndarray, "... out bytes"], kind: BlockType
    ) -> "Quantised":
        """Takes rows as GGUF has them, or the bytes of ``words``. Only odd rows are copied."""
        *leading, size = rows.shape
        *runs, words = kind.words_shape((*leading, size // kind.nbytes * kind.weights))
        if size % 2 and size % kind.nbytes == 0:
            rows = np.pad(rows, [(0, 0)] * len(leading) + [(0, 1)])
        return cls(rows.reshape(*runs, words * WORD.itemsize).view(WORD), kind)

    @property
    def blocks_in_run(self) -> int:
        return self.words.shape[-1] * WORD.itemsize // self.kind.nbytes

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, runs, _ = self.words.shape
        return (*leading, runs * self.blocks_in_run * self.kind.weights)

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
