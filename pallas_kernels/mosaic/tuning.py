"""Block sizes by card and head dim, from ``blocks.json``. The first row that matches wins.

A row's card is an architecture, or else "small" for 99 KiB of shared memory and "large" for more.
Where ``timed_on`` is null, the sizes are untimed, and only chosen to fit without spills.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from pallas_kernels.target import Target

PATH = Path(__file__).with_name("blocks.json")
TABLE: list[dict[str, Any]] = json.loads(PATH.read_text())


class Blocks(NamedTuple):
    keys: int  # Per step of the KV loop.
    stages: int  # Blocks of keys in flight.


DECODE_BLOCKS_PER_CORE = 4  # Thread blocks that splitting aims to give each core.
MIN_SPLIT_BLOCKS = 4  # A shorter split would not pay for its partial result.
MAX_SPLITS = 64


def blocks(kernel: str, target: Target, dim: int, fp8: bool) -> Blocks:
    if target.blocks is not None:
        return Blocks(*target.blocks)
    cards = f"sm_{target.sm}", "large" if target.large else "small"
    return next(
        Blocks(row["keys"], row["stages"])
        for row in TABLE
        if (row["kernel"], row["dim"]) == (kernel, dim)
        and row["card"] in cards
        and (8 if fp8 else 16) in row["pool_bits"]
    )


def prep_tokens(target: Target, tokens: int) -> int:
    """Tokens per thread block: more share a row's checks, but only once the card is full."""
    return min(max(tokens // (8 * target.cores), 1), 8)
