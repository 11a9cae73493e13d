"""The flags that every ablation takes."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import jaxpaged as jp
from experiments.ablations.grid import Grid, with_changes
from experiments.ablations.harness import Ablation, run
from experiments.ablations.subject import RANDOM, Subject


def main(*ablations: Ablation, argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a run failed or none was possible."""
    parser = _parser(ablations)
    args, rows = parser.parse_args(argv), []
    for ablation in ablations:
        try:
            grid = with_changes(ablation.small if args.small else ablation.grid, args.grid)
            model = args.model or (RANDOM if args.small else ablation.model)
            subject = Subject(model, args.seed, args.text)
            has_window = subject.has_window  # Loads the model, so a wrong name stops here.
        except (ValueError, OSError, jp.CheckpointError) as error:
            parser.error(str(error))
        print(f"{ablation.name}, on {subject.label}", flush=True)
        if not has_window and ablation.needs_window:
            print(f"skipped: {model} has no sliding window; try --model {RANDOM}", file=sys.stderr)
            continue
        if not has_window and "window" in grid:
            print(f"{model} has no sliding window, so window is not varied", file=sys.stderr)
            grid["window"] = [0]
        rows += run(ablation, subject, grid, args.out, args.again, subject.fingerprint())
    return 0 if rows and all(row["error"] is None for row in rows) else 1


def _parser(ablations: Sequence[Ablation]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="docs/research.md describes each ablation.")
    parser.add_argument("--model", help=f"a hub id, a folder, a GGUF file, or {RANDOM}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's manual")
    parser.add_argument("--out", type=Path, default=Path("results/ablations"))
    parser.add_argument("--small", action="store_true", help=f"a small grid, on {RANDOM}")
    parser.add_argument("--again", action="store_true", help="repeat the runs that are done")
    parser.set_defaults(grid=[])
    if len(ablations) == 1:
        default = f"by default {_spelled(ablations[0].grid)}"
        parser.add_argument("--grid", nargs="+", action="extend", metavar="NAME=A,B", help=default)
    return parser


def _spelled(grid: Grid) -> str:
    return " ".join(f"{name}={','.join(map(str, values))}" for name, values in grid.items())
