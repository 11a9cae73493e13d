"""Checks and times block sizes on this card, and writes the fastest into the table."""

import argparse
import itertools
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from experiments.benchmarks.gpu.cases import draw
from experiments.benchmarks.gpu.checks import expected
from experiments.benchmarks.gpu.contenders import paged
from experiments.benchmarks.gpu.race import enter, reason
from experiments.benchmarks.gpu.sizes import FULL, Heads, Sizes
from experiments.timing import compare
from pallas_kernels.checks.selfcheck import check_attention, make_case
from pallas_kernels.mosaic import tuning
from pallas_kernels.mosaic.tuning import Blocks
from pallas_kernels.target import Target, assume, find_target

KERNELS = ("decode", "prefill")
HEADS = {x.dim: x for x in (*(Heads(32, 8, dim) for dim in (32, 64, 128)), *FULL.heads)}
CANDIDATES = [Blocks(*x) for x in itertools.product((16, 32, 64, 128), (1, 2, 3, 4))]


def measure(
    kernel: str, heads: Heads, target: Target, candidates: Sequence[Blocks], sizes: Sizes
) -> dict[Blocks, float]:
    """The median seconds of each candidate that compiles and is right."""
    decode = kernel == "decode"
    case = draw(heads, sizes.decode if decode else sizes.prefill, sizes.layers)
    want, timers = expected(case), {}
    # The timed case is whole blocks, so a ragged one with a window checks the edges.
    window = sizes.decode.length // 10
    edges = make_case([(window + 21, 1 if decode else 5), (4, 1)], *heads, window)
    for blocks in candidates:
        try:
            with assume(target._replace(blocks=blocks)):
                check_attention(sizes.backend, "decode" if decode else "invariant", edges, window)
                timers[blocks] = enter(kernel, paged(sizes.backend), case, want, sizes)
        except Exception as error:  # Compilers and drivers raise all sorts.
            print(f"  skipped {blocks}: {reason(error)}", flush=True)
    seconds = compare(sizes.rounds, **{str(blocks): timer for blocks, timer in timers.items()})
    for name, each in seconds.items():
        print(f"  {name}: {min(each) * 1e6:.0f} to {max(each) * 1e6:.0f} us", flush=True)
    return {blocks: statistics.median(seconds[str(blocks)]) for blocks in timers}


def record(path: Path, key: dict[str, Any], blocks: Blocks, device: str) -> None:
    """Puts the row first, ahead of the defaults, in place of any with the same key."""
    others = [row for row in json.loads(path.read_text()) if not key.items() <= row.items()]
    rows = [key | blocks._asdict() | {"timed_on": device}, *others]
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def tune(kernel: str, heads: Heads, target: Target, path: Path, sizes: Sizes) -> None:
    print(f"{kernel}, head dim {heads.dim}", flush=True)
    seconds = measure(kernel, heads, target, CANDIDATES, sizes)
    if not seconds:
        raise SystemExit(f"no candidate works for {kernel} at head dim {heads.dim}")
    best = min(seconds, key=seconds.__getitem__)
    print(f"  chose {best}", flush=True)
    key = {"card": f"sm_{target.sm}", "kernel": kernel, "pool_bits": [16], "dim": heads.dim}
    record(path, key, best, jax.devices()[0].device_kind)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m experiments.tools.autotune", description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=KERNELS)
    parser.add_argument("--dims", nargs="+", type=int, choices=HEADS, default=list(HEADS))
    parser.add_argument("--table", type=Path, default=tuning.PATH, help="the file to update")
    arguments = parser.parse_args(argv)
    if (target := find_target("pallas")) is None:
        parser.error("JAX finds no NVIDIA GPU to tune on")
    for dim, kernel in itertools.product(arguments.dims, arguments.kernels):
        tune(kernel, HEADS[dim], target, arguments.table, FULL)


if __name__ == "__main__":
    main()
