"""Whole models on the Pallas kernels: interpreted here, and for real where there is a card."""

import functools

import jax
import numpy as np
import pytest

import jaxpaged as jp
from tests.kernels.backends import KERNELS
from tests.kernels.builds import POOL_PAGES, Program, assert_builds
from tests.support import Driver, golden, padded_batch, paged, tiny

LENGTH = 56


@functools.cache
def errors(name, backend, **overrides):
    """The mean error and the top-1 agreement in bfloat16, over chunks and then decode steps."""
    model, tokens = tiny(name, "bfloat16", **overrides), golden(name)["tokens"][:LENGTH]
    run = Driver(model, paged(model, num_pages=6, backend=backend).kv, tokens=27)
    rows = list(run.feed(0, tokens[:54]))
    for token in tokens[54:]:
        logits, run.kv, status = jp.step(model, run.kv, jp.Batch.pack({0: [token]}))
        assert not status.any()
        rows.append(logits[0])
    assert run.pages(0) == {"sliding": 2, "global": 4}
    got, want = np.stack(rows), golden(name)["logits"][:LENGTH]
    return np.abs(got - want).mean(), (got.argmax(axis=1) == want.argmax(axis=1)).mean()


def as_close_as_xla(name, error, agreement):
    xla_error, xla_agreement = errors(name, "xla")
    assert xla_error < 0.15  # transformers' own bfloat16 is off by 0.05 to 0.11.
    return error < 1.5 * xla_error, agreement >= xla_agreement - 0.06


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "gemma4-dense",
        *(pytest.param(f"gemma4-{x}", marks=pytest.mark.long) for x in ("edge", "moe")),
    ],
)
def test_gemma4_runs_across_released_pages(name):
    assert as_close_as_xla(name, *errors(name, KERNELS)) == (True, True)


@pytest.mark.long
def test_a_window_off_by_one_fails_both_bounds():
    wrong = errors("gemma4-dense", KERNELS, sliding_window=23)
    assert as_close_as_xla("gemma4-dense", *wrong) == (False, False)


def whole_step(decoding):
    model = tiny("gemma4-dense", "bfloat16")
    kv = jax.eval_shape(lambda: paged(model, num_pages=POOL_PAGES, backend="pallas").kv)
    batch = jp.Batch.decode([0, 1], [5, 6]) if decoding else padded_batch({0: [5]})
    return Program(jp.step, (model, kv, batch), donate=(1,))


@pytest.mark.slow
@pytest.mark.parametrize("sm", [pytest.param(80, marks=pytest.mark.long), 90])
def test_the_step_compiles_for_a_card_and_copies_no_pool(sm):
    assert_builds(sm, whole_step, {"decoding": True}, {"decoding": False})
