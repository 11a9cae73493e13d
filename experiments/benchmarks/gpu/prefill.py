"""Causal prefill attention with no window, against the card's matmul rate."""

from collections.abc import Iterator

from experiments.benchmarks.gpu.card import multiplying
from experiments.benchmarks.gpu.cases import draw
from experiments.benchmarks.gpu.race import Result, race
from experiments.benchmarks.gpu.sizes import Batch, Heads, Sizes


def least_flops(heads: Heads, batch: Batch) -> int:
    """Counts the two matmuls, for the keys that each query sees."""
    pairs = sum(range(batch.length - batch.new + 1, batch.length + 1))
    return 4 * batch.seqs * pairs * heads.q * heads.dim


def run(sizes: Sizes) -> Iterator[Result]:
    batch = sizes.prefill
    for heads in sizes.heads:
        job = f"prefill, head dim {heads.dim}, {batch.length:,} tokens"
        floor = multiplying(least_flops(heads, batch), sizes)
        yield race(job, "of the matmul rate", 0.5, draw(heads, batch, sizes.layers), sizes, floor)
