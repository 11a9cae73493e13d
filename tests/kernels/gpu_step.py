"""Compiles the engine's decode step of Gemma 4 12B for an H100, from shapes alone.

``python -m tests.kernels.gpu_step LAYERS ROWS`` prints what one step launches. A process binds to
one card, so a test calls ``measure_step``, which runs this in a process of its own.
"""

import argparse
import collections
import functools
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxpaged as jp
from experiments.benchmarks.gpu.model import random_model
from experiments.benchmarks.gpu.sizes import GEMMA
from experiments.tools import offline
from experiments.tools.schedule import Schedule
from jaxpaged.cache import creation
from jaxpaged.cache.step import StepKind
from jaxpaged.engine.runner import programs
from jaxpaged.models.families import parse_config
from jaxpaged.models.serving.flat_model import FlatModel
from jaxpaged.models.weights.forms import WeightForm
from tests.kernels.builds import POOL_PAGES, run_alone

SM = 90


def measure_step(layers: int, rows: int, sharing: bool = False) -> Schedule:
    """What one step launches. With ``sharing``, some of its rows have a prefix in common.

    Its cache can hold packed heads, which is the most that a step is given. No pool may be copied.
    """
    return Schedule(*run_alone(_schedule, layers, rows, sharing))


def decode_arguments(layers: int, rows: int) -> tuple[Any, ...]:
    """The arguments of ``programs.decode``, with no weight or pool allocated."""
    config = parse_config(GEMMA, {"num_hidden_layers": layers})

    def cache() -> jp.PagedKV:
        sizes = {"num_pages": POOL_PAGES, "max_seqs": 64, "max_len": 32768, "chunk_size": 2048}
        return jp.PagedKV.create(config.kv_spec, **sizes, dtype=jnp.bfloat16, backend="pallas")

    dtype = jnp.dtype("bfloat16")
    model = jax.eval_shape(lambda: FlatModel.of(random_model(config), dtype, WeightForm.FLOAT))
    with offline.targeting(SM), mock.patch.object(creation, "free_memory", return_value=2**40):
        kv = jax.eval_shape(cache)
    each = np.zeros(rows, np.int32)
    return model, kv, jp.Batch(each, each, each)


def compile_step(layers: int, rows: int, sharing: bool) -> offline.Build:
    kind = StepKind("decode", preallocated=True, no_shared_prefix=not sharing)
    step = functools.partial(programs.decode.__wrapped__, kind=kind)
    arguments = decode_arguments(layers, rows)
    build = offline.compile_for(SM, step, *arguments, donate=(1,), options=programs.STEP_OPTIONS)
    sizes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(arguments[1].pools)]
    assert build.temp_bytes < min(sizes) and build.aliased_bytes >= sum(sizes), "a pool is copied"
    return build


def _schedule(layers: int, rows: int, sharing: bool) -> Schedule:
    return compile_step(layers, rows, sharing).schedule


def _print(schedule: Schedule) -> None:
    print(f"{len(schedule.launches)} launches, {schedule.graphs} graphs")
    for title, names in [
        ("Outside a graph", schedule.outside),
        ("The host waits for", schedule.host_waits),
        ("Launches", schedule.launches),
    ]:
        print(f"{title}: {len(names)}")
        kinds = collections.Counter(name.rstrip("0123456789._") for name in names)
        for name, count in kinds.most_common():
            print(f"{count:6} {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.kernels.gpu_step", description=__doc__)
    parser.add_argument("layers", type=int)
    parser.add_argument("rows", type=int)
    parser.add_argument("--sharing", action="store_true", help="with the shared-prefix pass")
    parser.add_argument("--in-order", action="store_true", help="also list every launch")
    flags = parser.parse_args()
    found = _schedule(flags.layers, flags.rows, flags.sharing)
    _print(found)
    if flags.in_order:
        print("In order:", *found.launches, sep="\n")
