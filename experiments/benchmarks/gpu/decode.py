"""Decode attention over whole sequences, against the time to copy their K and V."""

from collections.abc import Iterator

from experiments.benchmarks.gpu.card import copying
from experiments.benchmarks.gpu.cases import draw
from experiments.benchmarks.gpu.race import Result, race
from experiments.benchmarks.gpu.sizes import Batch, Heads, Sizes


def least_bytes(heads: Heads, batch: Batch) -> int:
    """K, V and Q read once and the output written once, in 16 bits."""
    return 4 * batch.seqs * heads.dim * (batch.length * heads.kv + batch.new * heads.q)


def run(sizes: Sizes) -> Iterator[Result]:
    batch = sizes.decode
    for heads in sizes.heads:
        job = f"decode, head dim {heads.dim}, {batch.seqs} x {batch.length:,} tokens"
        floor = copying(least_bytes(heads, batch), sizes)
        yield race(job, "of copy bandwidth", 0.85, draw(heads, batch, sizes.layers), sizes, floor)
