import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.tools import offline
from jaxpaged import SamplingParams as P
from jaxpaged.device.sharding import place
from jaxpaged.sampling import logit_adjustments
from jaxpaged.sampling.logprobs import SIZES, TopLogprobs, score
from jaxpaged.sampling.sampler import Sampler
from pallas_kernels import prep
from pallas_kernels.checks.selfcheck import make_case
from tests.kernels.builds import run_alone
from tests.sampling.helpers import MAX_LEN, ROWS, VOCAB, draw, generate, new_sample, random_logits
from tests.support import DATA

FEATURES = [
    P(temperature=0),
    P(seed=1, logprobs=3),
    P(seed=2, top_k=5, logprobs=200),
    P(seed=3, top_k=70, top_p=0.9, repetition_penalty=1.5, logprobs=0),
    P(temperature=0, logit_bias=dict.fromkeys(range(100), 2), frequency_penalty=1, logprobs=20),
    P(seed=5, min_tokens=9, min_p=0.1),
    P(seed=6, regex="[a-z]{20}", logprobs=2),
]


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def assert_top(top, logprobs, count):
    assert list(top) == np.argsort(-logprobs, kind="stable")[:count].tolist()
    np.testing.assert_allclose(list(top.values()), logprobs[list(top)], rtol=0, atol=1e-5)


@pytest.mark.parametrize("vocab", [256, 5000])
def test_a_seed_draws_what_it_drew_in_the_first_release(vocab):
    recorded = json.loads((DATA / "first-release-draws.json").read_text())
    logits = np.random.default_rng(vocab).normal(size=(64, vocab)).astype(np.float32) * 2
    params = [P(seed=row, **recorded["settings"][row % 8]) for row in range(64)]
    samples = [
        new_sample(p, prompt=[4] * row, index=p.first_sample) for row, p in enumerate(params)
    ]
    assert [x.id for x in draw(logits, samples)] == recorded["tokens"][str(vocab)]


@pytest.mark.parametrize("vocab", [256, 5000])
def test_logprobs_are_those_of_the_raw_logits(vocab):
    logits = random_logits(0, vocab).round(1) + 0.05  # With many ties.
    counts = [None, 0, 1, 5, 20, 21, min(vocab, 1024)]
    params = [P(logprobs=count, temperature=0.3, logit_bias={9: 50}) for count in counts]
    results = draw(logits, [new_sample(p) for p in params])
    for result, logprobs, count in zip(results, log_softmax(logits), counts, strict=False):
        assert (result.id, result.logprob) == (9, pytest.approx(logprobs[9], abs=1e-5))
        if count is None:
            assert result.top is None
        else:
            assert_top(result.top, logprobs, count)


def test_score_adds_the_tokens_own_id():
    logits, sampler = random_logits(0), Sampler(VOCAB, MAX_LEN, None)
    logprobs, tokens = log_softmax(logits), [int(logits[0].argmax()), int(logits[1].argmin())]
    best, worst = sampler.score(jnp.asarray(logits), tokens, 3)
    assert_top(best.top, logprobs[0], 3)
    assert worst.top.popitem() == (tokens[1], pytest.approx(logprobs[1].min(), abs=1e-5))
    assert_top(worst.top, logprobs[1], 3)
    assert sampler.score(jnp.asarray(logits), tokens, 0)[1].top == {worst.id: worst.logprob}
    assert sampler.score(jnp.asarray(logits), tokens, None)[1] == (worst.id, worst.logprob, None)


def test_a_row_does_not_depend_on_its_neighbours():
    params = [*FEATURES, P(seed=7, logits_processor=lambda ids, count, logits: -logits)]
    together = [new_sample(p) for p in params]
    apart = [new_sample(p) for p in params]
    for step in range(5):
        logits = random_logits(step)
        for row, result in enumerate(draw(logits, together)):
            assert draw(logits, [None] * row + [apart[row]]) == [None] * row + [result]
            assert (result.top or {}).get(result.id, result.logprob) == result.logprob
            together[row].append(result.id)
            apart[row].append(result.id)


def test_a_processor_sees_the_penalties_and_the_grammar_has_the_last_word():
    def invert(ids, count, logits):
        return -logits

    options = {"temperature": 0, "logits_processor": invert, "logit_bias": {9: -99, 100: -50}}
    samples = [new_sample(P(**options)), new_sample(P(regex="[a-z]", **options))]
    assert [x.id for x in draw(random_logits(0), samples)] == [9, 100]


def test_a_processor_gets_the_reply_so_far():
    def count_up(ids, count, logits):
        return logits.at[jnp.where(count, ids[count - 1] + count, 10)].set(99)

    [sample] = generate([new_sample(P(max_tokens=4, logits_processor=count_up))])
    assert (sample.token_ids, sample.finish_reason) == ([10, 11, 13, 16], "length")


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_failure_stays_in_its_row(temperature):
    def fails_as_it_runs(ids, count, logits):
        return jax.pure_callback(lambda x: 1 / 0, logits, logits)

    failures = {
        "after 3 tokens are not finite": {},
        "not finite": {"logprobs": 5},
        "are not finite": {"repetition_penalty": 2},
        "no token is left": {"logit_bias": dict.fromkeys(range(VOCAB), -np.inf)},
        "it must leave one": {"logits_processor": lambda ids, count, logits: logits - jnp.inf},
        "division by zero": {"logits_processor": fails_as_it_runs},
    }
    clean = random_logits(0)
    logits = clean.copy()
    logits[0, 77], logits[1], logits[2, 5], logits[7] = np.nan, -np.inf, np.inf, np.nan
    options = [*failures.values(), {"logprobs": 2}]
    samples = [new_sample(P(temperature=temperature, **x)) for x in options]
    drawn = Sampler(VOCAB, MAX_LEN, None).draw(jnp.asarray(logits), samples)
    *errors, survivor = drawn.results()
    for error, message in zip(errors, failures, strict=True):
        assert isinstance(error, Exception) and message in str(error)
    assert survivor == draw(clean, [None] * 6 + samples[6:])[6]
    assert drawn.tokens.dtype == np.int32
    assert set(drawn.tokens.tolist()) <= set(range(VOCAB))


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {VOCAB: 1}},
        {"stop_token_ids": [VOCAB]},
        {"logprobs": VOCAB + 1},
        {"prompt_logprobs": VOCAB + 1},
        {"logits_processor": lambda ids, count, logits: logits[1:]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_work_with_the_vocabulary_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Sampler(VOCAB, MAX_LEN, None).check(P(**options))


def check_nothing_compiles_after_warmup(mesh):
    compiles = []

    def listen(event, duration_secs, **_):
        if event.endswith("/backend_compile_duration"):
            compiles.append(event)

    def logits(seed):  # As a step gives them, in a shape that no other test has compiled.
        return jax.jit(jnp.negative)(place(random_logits(seed)[: ROWS - 1], mesh))

    sampler, first, second = Sampler(VOCAB, MAX_LEN, mesh), logits(0), logits(1)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        sampler.warmup(first)
        assert compiles
        compiles.clear()
        batches = [[], *([p] for p in FEATURES), FEATURES]
        drawn = [sampler.draw(second, [new_sample(p) for p in batch]) for batch in batches]
        results = [x.results() for x in drawn]
        for top in (None, 0, 7, 99):
            sampler.score(second, [1, 2], top)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiles == []
    assert {(x.tokens.sharding, x.tokens.committed) for x in drawn} == {
        (first.sharding, first.committed)
    }
    np.testing.assert_array_equal(second, -random_logits(1)[: ROWS - 1])
    return [x.id for x in results[-1]]


def test_nothing_compiles_after_warmup():
    check_nothing_compiles_after_warmup(None)


@pytest.mark.slow
def test_a_mesh_draws_the_same_and_compiles_nothing_after_warmup():
    program = (
        "import jax; from tests.sampling.test_sampler import check_nothing_compiles_after_warmup "
        "as run; assert run(jax.sharding.Mesh(jax.devices(), ('model',))) == run(None)"
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-c", program], check=True, cwd=DATA.parents[1], env=environment
    )


def host_waits():
    penalties = new_sample(P(repetition_penalty=2)).penalties
    logits = jax.ShapeDtypeStruct((ROWS, 8192), np.float32)
    allowed = jax.ShapeDtypeStruct((ROWS, 256), np.uint32)
    q, *pools, rows = make_case([(3, 1)], 1, 1, 32)

    def run(logits, allowed, q, pools, rows):  # `compile_for` needs a kernel to report on.
        adjusted = logit_adjustments.mask(
            logit_adjustments.penalise(logit_adjustments.copy(logits), {0: penalties}), allowed
        )
        best = TopLogprobs(logits, score(logits, np.arange(ROWS))[1], SIZES)._found
        return adjusted, best, prep(q, None, None, *pools, rows, backend="pallas")[0]

    return offline.compile_for(90, run, logits, allowed, q, pools, rows).schedule.host_waits


@pytest.mark.slow
def test_no_adjustment_or_search_makes_a_gpus_host_wait():
    assert run_alone(host_waits) == []
