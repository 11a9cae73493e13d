"""Checks and times the kernels and a whole model beside their peers. Writes JSON and a plot."""

import argparse
import dataclasses
import functools
import importlib.metadata
import itertools
import json
import platform
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from experiments.benchmarks.gpu import card, cascade, decode, model, prefill, weights
from experiments.benchmarks.gpu.plot import plot
from experiments.benchmarks.gpu.race import Result
from experiments.benchmarks.gpu.sizes import FULL, SMALL

PARTS = {
    "card": card.run,
    "decode": decode.run,
    "prefill": prefill.run,
    "cascade": cascade.run,
    "weights": weights.run,
    "model": model.run,
    "model-xla": model.run_xla,
    **{f"model-{x}": functools.partial(model.run, form=x) for x in list(model.FORMS)[1:]},
}


def show(result: Result) -> None:
    verdict = {None: "", True: "met", False: "missed"}[result.met]
    print(f"{result.job}, {result.unit}" + (verdict and f": target {result.target} {verdict}"))
    for name, x in result.scores.items():
        print(f"  {name}: {statistics.median(x):.4g} ({min(x):.4g} to {max(x):.4g})")
    for name, reason in result.skipped.items():
        print(f"  {name} did not run: {reason}")
    if result.profile:
        print("  microseconds:", ", ".join(f"{x} {us:.1f}" for x, us in result.profile.items()))


def set_aside(path: Path) -> None:
    """Moves a report to earlier/, under the next number. Time on a card is too dear to erase."""
    if path.exists():
        (folder := path.parent / "earlier").mkdir(exist_ok=True)
        names = (folder / f"{path.stem}.{number}.json" for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m experiments.benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; or all")
    parser.add_argument("--small", action="store_true", help="tiny sizes, which a CPU can run")
    parser.add_argument("--out", type=Path, default=Path("results/gpu"))
    arguments, device = parser.parse_args(argv), jax.devices()[0]
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}: choose from {', '.join(PARTS)}")
    if device.platform != "gpu" and not arguments.small:
        parser.error("JAX finds no GPU: pass --small to try the benchmark on a CPU")

    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")}
    versions |= {"python": platform.python_version(), "platform": device.client.platform_version}
    setting = {"device": device.device_kind, "small": arguments.small, "versions": versions}
    arguments.out.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts or PARTS:
        path = arguments.out / f"{part}.json"
        set_aside(path)  # Now, or a part that fails would leave older figures as its own.
        results: list[dict[str, Any]] = []
        for result in PARTS[part](SMALL if arguments.small else FULL):
            show(result)
            results.append(dataclasses.asdict(result) | {"met": result.met})
        path.write_text(json.dumps(setting | {"results": results}, indent=1) + "\n")

    # Parts from earlier runs join the plot, if they are comparable.
    paths = [arguments.out / f"{part}.json" for part in PARTS]
    reports = [json.loads(path.read_text()) for path in paths if path.exists()]
    plot([x for x in reports if setting.items() <= x.items()], arguments.out / "plot.png")


if __name__ == "__main__":
    main()
