"""Block sizes by card and head dim. They are chosen to fit without spills, and are untimed."""

from typing import NamedTuple

from pallas_kernels.mosaic.target import Target


class Blocks(NamedTuple):
    keys: int  # Per step of the KV loop.
    stages: int  # Blocks of keys in flight.


# Each row is head dims 32, 64, 128, 256 and 512. "small" cards have 99 KiB of shared memory.
_TABLE = {
    ("decode", "large"): ((64, 3), (64, 3), (64, 2), (32, 2), (32, 2)),
    ("decode", "small"): ((64, 3), (64, 2), (32, 2), (32, 2), (32, 1)),
    ("prefill", "hopper"): ((128, 3), (128, 3), (64, 3), (64, 2), (32, 2)),
    ("prefill", "large"): ((64, 2), (32, 2), (32, 2), (16, 2), (16, 2)),
    ("prefill", "small"): ((64, 2), (32, 2), (32, 2), (16, 2), (16, 1)),
}
# An fp8 pool also needs room for a widened block.
_FP8_TABLE = {
    **_TABLE,
    ("prefill", "hopper"): ((64, 2), (64, 2), (64, 2), (32, 2), (32, 2)),
}

DECODE_BLOCKS_PER_CORE = 4  # Thread blocks that splitting aims to give each core.
MIN_SPLIT_BLOCKS = 4  # A shorter split would not pay for its partial result.
MAX_SPLITS = 64


def blocks(kernel: str, target: Target, dim: int, fp8: bool) -> Blocks:
    card = "large" if target.smem_bytes > 99 * 1024 else "small"
    if kernel == "prefill" and target.sm == 90:
        card = "hopper"
    return Blocks(*(_FP8_TABLE if fp8 else _TABLE)[kernel, card][dim.bit_length() - 6])


def prep_tokens(target: Target, tokens: int) -> int:
    """Tokens per thread block: more share a row's checks, but only once the card is full."""
    return min(max(tokens // (8 * target.cores), 1), 8)
