"""Decode for forks on a global layer, against our decode that reads the prefix for each fork."""

from collections.abc import Iterator

from experiments.benchmarks.gpu.cases import draw
from experiments.benchmarks.gpu.contenders import paged
from experiments.benchmarks.gpu.race import Result, race
from experiments.benchmarks.gpu.sizes import Sizes


def run(sizes: Sizes) -> Iterator[Result]:
    batch = sizes.cascade
    job, unit = f"decode, {batch.seqs} forks of {batch.shared:,} tokens", "times unshared decode"
    case = draw(sizes.heads[-1], batch, sizes.layers)
    yield race(job, unit, 8, case, sizes, paged(sizes.backend), cascade=True)
