"""``offline.compile_for`` tells what a program launches, and where the host would wait."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from experiments.tools import offline
from pallas_kernels import Norms, prep
from pallas_kernels.checks.selfcheck import make_case
from tests.kernels.builds import run_alone


def check_schedules():
    q, *pools, rows = make_case([(3, 1)], 1, 1, 32)
    serial = itertools.count(1)

    def schedule(then, **options):
        norms = Norms(q[0, 0], eps=next(serial))  # A process reports on each kernel only once.

        def run(q, pools, rows):
            q = prep(q, None, None, *pools, rows, norms=norms, backend="pallas")[0]
            return then(q.astype(jnp.float32), rows.kv_lens[0])

        options |= {"xla_gpu_graph_min_graph_size": 1}
        return offline.compile_for(90, run, q, pools, rows, options=options).schedule

    def loop(x, count):
        return lax.fori_loop(0, count, lambda _, x: jnp.sin(x), x)

    plain = schedule(lambda x, _: x)
    assert plain.launches.count("paged_prep") == 1
    # With no card, JAX 0.11 keeps Mosaic kernels and loops out of graphs.
    captures, whole = jax.__version_info__ >= (0, 12), (1, [], [])
    assert plain[1:] == (whole if captures else (2, ["paged_prep"], []))

    bare = schedule(lambda x, _: x, xla_gpu_enable_command_buffer="")
    assert (bare.graphs, bare.outside, bare.host_waits) == (0, plain.launches, [])

    looped = schedule(loop)
    assert looped.graphs > plain.graphs
    assert [name.split(".")[0] for name in looped.host_waits] == ["while"]

    captured = schedule(loop, xla_gpu_enable_command_buffer="FUSION,CUSTOM_CALL,WHILE")
    assert captured[1:] == (whole if captures else looped[1:])
    assert captured.launches == looped.launches

    assert schedule(lambda x, _: jax.device_put(x, jax.memory.Space.Host)).host_waits


@pytest.mark.slow
def test_graphs_loops_and_copies_to_the_host_are_found():
    run_alone(check_schedules)
