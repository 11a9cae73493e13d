"""What XLA compiles a steady decode step into for an H100, and when the engine may use it."""

import jax
import numpy as np
import pytest

import jaxpaged as jp
from experiments.tools import offline
from jaxpaged.cache.step import StepKind, copy_on_write
from jaxpaged.engine.runner import runner
from jaxpaged.models.forward import advance
from jaxpaged.sampling import draw as sampling
from pallas_kernels import prep
from pallas_kernels.checks.selfcheck import make_case
from tests.kernels.builds import run_alone
from tests.kernels.gpu_step import measure_step
from tests.support import (
    assert_follows_oracle,
    engine,
    greedy,
    ids,
    padded_batch,
    paged,
    spy_on,
    tiny,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "sharing"), [pytest.param(8, False, marks=pytest.mark.long), (32, True)]
)
def test_gemma4_12b_decodes_in_one_graph_of_at_most_1000_kernels(rows, sharing):
    step = measure_step(48, rows, sharing)
    assert step.launches.count("paged_decode") == 48
    assert step.launches.count("paged_prefill") == (8 if sharing else 0)
    assert len(step.launches) <= 1000
    assert (step.graphs, step.outside, step.host_waits) == (1, [], [])


def sampler_waits():
    draws = sampling.DrawSettings.of([(params, 0, 0, 0) for params in sampling.WARMUP_PARAMS])
    logits = jax.ShapeDtypeStruct((len(draws.seed), 8192), np.float32)
    q, *pools, rows = make_case([(3, 1)], 1, 1, 32)

    def run(logits, q, pools, rows):  # `compile_for` needs a kernel to report on.
        return sampling.draw(logits, draws), prep(q, None, None, *pools, rows, backend="pallas")[0]

    return offline.compile_for(90, run, logits, q, pools, rows).schedule.host_waits


@pytest.mark.slow
def test_no_kind_of_draw_makes_the_host_wait():
    assert run_alone(sampler_waits) == []


@pytest.mark.slow
def test_a_settled_step_refuses_what_it_was_promised_would_not_happen():
    @jax.jit
    def preallocated(kv, batch):
        return advance(tiny(), kv, batch, StepKind("mixed", preallocated=True))[1:]

    run = paged(num_pages={"sliding": 4, "global": 4})
    run.feed(0, ids(0, 20))
    forked, batch = run.kv.fork(0, 1)[0], padded_batch({1: [5]})
    for kv, appends in ((forked, batch), (run.kv, padded_batch({1: ids(1, 33)}))):
        after, status = preallocated(kv, appends)
        assert status[0] == jp.Status.NO_PAGES
        np.testing.assert_array_equal(after.lengths, kv.lengths)
        after.check()
    after, status = preallocated(copy_on_write(forked, batch.slots, batch.counts > 0), batch)
    assert (status[0], after.lengths[1], after.free_pages["global"]) == (jp.Status.OK, 21, 1)
    after.check()


def test_the_shared_prefix_pass_runs_only_for_rows_that_share_one(monkeypatch):
    choose, kinds = runner.Shapes.choose, []

    def as_on_a_gpu(*arguments):
        return choose(*arguments)._replace(sharing=[4])

    monkeypatch.setattr(runner.Shapes, "choose", as_on_a_gpu)
    spy_on(monkeypatch, "decode", lambda *arguments: kinds.append(arguments[4].no_shared_prefix))
    llm, long = engine(), ids(0, 140)
    for prompts, apart in (([long, ids(1, 140)], True), ([long, [*long, 7]], False)):
        kinds.clear()
        for prompt, result in zip(prompts, llm.generate(prompts, greedy(9)), strict=True):
            assert_follows_oracle(prompt, result.outputs[0], greedy=True)
        assert all(kinds) == apart
