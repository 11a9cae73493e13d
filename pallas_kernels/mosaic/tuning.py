"""Block sizes by card and head dim, from ``blocks.json``. The first row that matches wins.

A row's card is an architecture, or else "small" for 99 KiB of shared memory and "large" for more.
Where ``timed_on`` is null, the sizes are untimed, and only chosen to fit without spills.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pallas_kernels.target import Target

PATH = Path(__file__).with_name("blocks.json")
TABLE: list[dict[str, Any]] = json.loads(PATH.read_text())


class Blocks(NamedTuple):
    keys: int  # Per step of the KV loop.
    stages: int  # Blocks of keys in flight.


MIN_SPLIT_BLOCKS = 4  # A shorter split would not pay for its partial result.
MAX_SPLITS = 256  # Of one row, which are merged in turn.
MIN_SPLIT_SLICES = 2  # The same limit, for a matmul's splits.
MATMUL_BLOCKS_PER_CORE = 4  # While one dequantizes, the others multiply or wait.
MATMUL_MAX_STAGES = 4


def blocks(kernel: str, target: Target, dim: int, narrow: bool) -> Blocks:
    if target.blocks is not None:
        return Blocks(*target.blocks)
    cards = f"sm_{target.sm}", "large" if target.large else "small"
    return next(
        Blocks(row["keys"], row["stages"])
        for row in TABLE
        if (row["kernel"], row["dim"]) == (kernel, dim)
        and row["card"] in cards
        and (8 if narrow else 16) in row["pool_bits"]
    )


def decode_blocks_per_core(target: Target, dim: int, shared_bytes: int) -> int:
    """Returns how many thread blocks a core runs at once."""
    by_registers = 4 if dim <= 64 else 3  # At up to 128 a thread, or 168.
    return min(max(target.blocks_that_fit(shared_bytes), 1), by_registers)


def matmul_stages(target: Target, shared_bytes: Callable[[int], int]) -> tuple[int, int]:
    """Returns the slices in flight, and the thread blocks in a core."""
    for stages in range(MATMUL_MAX_STAGES, 1, -1):
        if (fit := target.blocks_that_fit(shared_bytes(stages))) >= MATMUL_BLOCKS_PER_CORE:
            break
    return stages, min(fit, MATMUL_BLOCKS_PER_CORE)


def prep_tokens(target: Target, tokens: int) -> int:
    """Returns a thread block's tokens: several share a row's checks once the card is full."""
    return min(max(tokens // (8 * target.cores), 1), 8)
