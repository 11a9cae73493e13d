"""Compiles programs to cubins with no GPU. A process binds to one card, so each gets its own.

A *factory* is a module-level function that returns a ``Program``. ``assert_builds`` calls it in
the subprocess, where ``backend="pallas"`` works.
"""

import json
import math
import os
import re
import runpy
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

ROOT = Path(__file__).parents[2]
POOL_PAGES = 4099  # Unlike any other size, so that a pool stands out in the HLO.
_FREE_OPS = {"parameter", "get-tuple-element", "bitcast", "custom-call"}


class Program(NamedTuple):
    """``fn(*args)``. The pools are the leaves of ``args`` with POOL_PAGES pages for each layer."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]  # Arrays or ShapeDtypeStructs.
    donate: Sequence[int] = ()  # The arguments whose pools must be updated in place.


def assert_builds(sm: int, factory: Callable[..., Program], *cases: dict[str, Any]) -> list[Any]:
    """Asserts that ``factory(**case)`` spills no register and copies no pool, for each case.

    Returns the places where each case makes the host wait.
    """
    return run_alone(_check_all, sm, factory.__code__.co_filename, factory.__name__, cases or [{}])


def run_alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a module-level function in a process of its own. What goes in and out is JSON."""
    request = json.dumps([function.__code__.co_filename, function.__name__, arguments])
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
    command = [sys.executable, "-m", "tests.kernels.builds", request]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-1000:] + result.stderr[-4000:]
    *printed, returned = result.stdout.splitlines()
    print(*printed, sep="\n")
    return json.loads(returned)


def _pools(tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if x.ndim >= 3 and x.shape[0] % POOL_PAGES == 0]


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * np.dtype(array.dtype).itemsize


def _check(sm: int, factory: Callable[..., Program], case: dict[str, Any]) -> list[str]:
    from experiments.tools import offline

    with offline.targeting(sm):
        fn, args, donate = factory(**case)
    assert _pools(args), f"no argument is a pool of {POOL_PAGES} pages"
    build = offline.compile_for(sm, fn, *args, donate=donate)
    print(f"sm_{sm} {case}: {build.registers} registers, {build.smem_bytes} B SMEM", flush=True)
    assert build.spill_bytes == 0, f"{case} spills {build.spill_bytes} bytes"
    assert "Performance Loss" not in build.log, build.log  # Serialised wgmma, and the like.
    # The leading space keeps the search linear in a kernel's serialised body, which has none.
    pages = "|".join({str(x.shape[0]) for x in _pools(args)})
    made = re.findall(rf" (\S+) = \w+\[(?:{pages}),\d+,\d+(?:,\d+)?\]\S* ([\w-]+)\(", build.hlo)
    assert made, "a pool is at least a parameter, so this pattern must find something"
    # Copy on write replaces one page, in place: the checks of memory below would show otherwise.
    makers = {op for name, op in made if not re.search("dynamic.update.slice|scatter", name)}
    assert makers <= _FREE_OPS, f"{case} copies a pool: {makers - _FREE_OPS}"
    # Scales and positions are paged too, but are smaller than a step's own activations.
    smallest_kv = min(_bytes(x) for x in _pools(args) if x.ndim == 4 and x.dtype != np.int32)
    assert build.temp_bytes < smallest_kv, f"{case} has a pool's worth of scratch"
    donated = sum(map(_bytes, _pools([args[i] for i in donate])))
    assert build.aliased_bytes >= donated, f"{case} does not update its pools in place"
    return build.schedule.host_waits


def _check_all(sm: int, path: str, name: str, cases: Sequence[dict[str, Any]]) -> list[Any]:
    factory = runpy.run_path(path)[name]
    return [_check(sm, factory, case) for case in cases]


if __name__ == "__main__":
    file, called, given = json.loads(sys.argv[1])
    print(json.dumps(runpy.run_path(file)[called](*given)))
