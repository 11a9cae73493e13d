import jax
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged import SamplingParams as P
from jaxpaged.sampling import logit_adjustments
from tests.sampling.helpers import draw, generate, new_sample, random_logits
from tests.support import DATA

# As in tests/data/make_penalties.py.
SETTINGS = {
    "bias": {"logit_bias": {3: 2.5, 5: -4.0, 9: 6.0, 40: -np.inf, 63: 0.25}},
    "repetition": {"repetition_penalty": 1.7},
    "min_tokens": {"min_tokens": 4},
}
SETTINGS["all"] = {name: x for options in SETTINGS.values() for name, x in options.items()}


def penalised(row, sample):
    """The row after its sample's penalties, which must leave its neighbour alone."""
    logits = np.asarray(
        logit_adjustments.penalise(
            logit_adjustments.copy(np.stack([row, row])), {1: sample.penalties}
        )
    )
    np.testing.assert_array_equal(logits[0], row)
    return logits[1]


@pytest.mark.parametrize("name", SETTINGS)
def test_adjustments_equal_those_of_transformers(name):
    golden = np.load(DATA / "penalties.npz")
    params = P(temperature=0, **SETTINGS[name])
    sample = new_sample(params, prompt=golden["prompt"].tolist(), end_tokens=(1, 9))
    steps = zip(golden["logits"], golden[name], [*golden["reply"].tolist(), 2], strict=True)
    for row, want, token in steps:
        np.testing.assert_array_equal(penalised(row, sample), want)
        assert draw(row[None], [sample])[0].id == want.argmax()
        sample.append(token)


def test_presence_and_frequency_follow_openais_formula_over_many_chunks():
    random, row = np.random.default_rng(0), random_logits(0, 3000)[0]
    prompt, reply = random.integers(2, 3000, 900), random.integers(2, 3000, 2000)
    params = P(
        max_tokens=9999, repetition_penalty=1.3, presence_penalty=0.7, frequency_penalty=-0.4
    )
    sample = new_sample(params, prompt=prompt.tolist())
    for token in reply.tolist():
        sample.append(token)
    counts, seen = np.bincount(reply, minlength=3000), np.isin(range(3000), [*prompt, *reply])
    want = np.where(seen, np.where(row < 0, row * 1.3, row / 1.3), row)
    want = want - counts * -0.4 - (counts > 0) * 0.7
    assert seen.sum() > 3 * 512
    np.testing.assert_allclose(penalised(row, sample), want, rtol=0, atol=1e-6)


def test_presence_ignores_the_prompt():
    row, sample = random_logits(0)[0], new_sample(P(presence_penalty=2), prompt=[7, 8])
    sample.append(9)
    assert np.flatnonzero(penalised(row, sample) != row).tolist() == [9]


def test_min_tokens_holds_back_every_end_token_for_just_that_long():
    params = [P(logit_bias={1: 100, 7: 200}, min_tokens=count) for count in (0, 1, 5)]
    samples = generate([new_sample(p, end_tokens=(1, 7)) for p in params])
    assert [(len(x.token_ids), x.token_ids[-1]) for x in samples] == [(1, 7), (2, 7), (6, 7)]
    assert {x.finish_reason for x in samples} == {"stop"}


@pytest.mark.parametrize("temperature", [0, 1])
def test_settings_beyond_float32_still_draw(temperature):
    params = P(
        temperature=temperature,
        logit_bias={1: 1e300, 4: 1e300},
        repetition_penalty=1e-300,
        min_tokens=1,
    )
    logits = -np.abs(random_logits(0))
    assert draw(logits, [new_sample(params, prompt=[1, 4])])[0].id == 4


def test_the_pure_sampler_applies_a_bias():
    logits = jax.numpy.asarray(random_logits(0)[:2])
    params = [P(temperature=0), P(seed=0, logit_bias={17: 100})]
    for run in (lambda x: jp.sample(x, params, 0), jax.jit(lambda x: jp.sample(x, params, 0))):
        assert run(logits).tolist() == [logits[0].argmax(), 17]
    with pytest.raises(ValueError, match="logit_bias"):
        jp.sample(logits, P(seed=0, logit_bias={256: 1}), 0)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.1},
        {"presence_penalty": 1},
        {"frequency_penalty": 1},
        {"min_tokens": 1},
        {"json_schema": {}},
        {"regex": "a"},
        {"choices": ["a"]},
        {"logits_processor": print},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_pure_sampler_refuses_what_needs_history(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        jp.sample(random_logits(0), P(seed=0, **options), 0)
