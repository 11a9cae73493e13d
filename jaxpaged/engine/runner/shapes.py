"""The few sizes to which the engine pads its work. Each is a program to compile."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxpaged.device import machine
from jaxpaged.engine.sizing import Sizes, ladder
from pallas_kernels.operands import MOSAIC

# The native matmul skips padding, but norms and activations do not. That shows in a step of a few
# tokens, and in the many steps of prompts beside a few dozen replies. So these have shapes too.
# The first is also `kFewRows`, up to which a float matmul takes its quicker method for few rows.
SHORT_STEPS = 16, 128


class Shapes(NamedTuple):
    """The sizes that are compiled, each list in rising order."""

    tokens: list[int]  # Of a step of any rows.
    decode: list[int]  # Rows of a step with one token in each.
    # The same, for rows that share a prefix. Without these, every decode step looks for one.
    sharing: list[int]
    head: list[int]  # Rows of logits.
    rows: int  # The most rows in a step.
    skips_padding: bool = False  # Whether the matmul does, which makes padding cheap.

    @classmethod
    def choose(cls, sizes: Sizes, backend: str) -> "Shapes":
        here = machine.current()
        if sizes.config.deterministic:
            # XLA orders its sums by shape, so only one shape for everything gives equal bits.
            step = sizes.longest_step
            return cls([step], [], [], [here.deterministic_head], step)
        if skips_padding := backend == "native":
            tokens = ladder(64, 8, sizes.chunk_size)
        else:
            tokens = ladder(here.smallest_step, 4, sizes.chunk_size)
        # A lossy policy ends a row's chunk at each multiple of its interval.
        tokens += [x for x in sizes.memory.intervals if tokens[0] < x < sizes.chunk_size]
        tokens += [x for x in SHORT_STEPS if skips_padding and 4 * x <= sizes.chunk_size]
        decode = sorted({1, *ladder(8, 4, sizes.max_seqs)})
        # Only on a GPU does the search for shared pages cost a step much when there are none.
        splits_off = backend in MOSAIC and sizes.max_seqs > 1
        sharing = ladder(32, 4, sizes.max_seqs) if splits_off else []
        head = [1, *ladder(8, 4, 64)]
        if skips_padding and sizes.guessing_step:
            head = sorted({*head, SHORT_STEPS[0]})
        return cls(sorted(set(tokens)), decode, sharing, head, sizes.max_seqs, skips_padding)


def bucket(sizes: Sequence[int], needed: int) -> int:
    """Returns the smallest of ``sizes`` that holds ``needed``."""
    return next(size for size in sizes if size >= needed)


def padded(array: np.ndarray, rows: int) -> np.ndarray:
    """Returns an array's first ``rows`` rows, with zeros for those that it lacks."""
    whole = np.zeros((rows, *array.shape[1:]), array.dtype)
    whole[: len(array)] = array[:rows]
    return whole
