"""A user's function counts as it is when it is passed, whatever becomes of what it reads."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpaged as jp
from jaxpaged.traced import Traced
from tests.methods import oracle
from tests.support import Driver, assert_logits, engine, greedy, ids, paged, tiny

TOKENS = ids(1, 48)
OLDEST, NEWEST = list(range(8)), list(range(40, 48))


class ByPosition(nnx.Module):
    def __init__(self, weight=1.0):
        self.weight = nnx.Param(jnp.full(1, weight))

    def __call__(self, tokens):
        return tokens.positions * self.weight[...]


def llama(**options):
    return engine(tiny("llama"), num_pages=24, **options)


def kept(resident):
    return sorted(x for x in np.asarray(resident.positions)[:, 0].tolist() if x >= 0)


def scaled(factor):
    return lambda layer, keys, values: (keys, values * factor)


def test_a_trace_has_copies_of_its_arrays_and_knows_those_of_a_nested_jit():
    array, x = np.ones(2, np.float32), np.arange(2, dtype=np.float32)
    first = Traced.of(lambda x: x + array, x)
    array *= 2
    second = Traced.of(lambda x: x + array, x)
    assert (first.run(x).tolist(), second.run(x).tolist()) == ([1, 2], [2, 3])
    assert first.program == second.program and first.digest() != second.digest()
    nested = [Traced.of(jax.jit(lambda x, y=y: x + y), x) for y in (array, -array)]
    assert [each.run(x).tolist() for each in nested] == [[2, 3], [-2, -1]]


def test_a_trace_has_a_copy_of_a_scalar_and_knows_which_function_it_calls_back():
    scalar, x = np.ones((), np.float32), np.ones(2, np.float32)
    traced = Traced.of(lambda x: x * scalar, x)
    scalar.fill(5)
    assert traced.run(x).tolist() == [1, 1]

    def adding(number):
        return lambda x: jax.pure_callback(lambda x: x + number, x, x)

    assert [Traced.of(adding(number), x).run(x)[0] for number in (1, 2)] == [2, 3]


def test_a_trained_score_counts_at_once_compiles_nothing_and_leaves_earlier_edits():
    llm, score = llama(), ByPosition()
    root, policy = llm.context(TOKENS), jp.TopTokens(8, score)
    (first := root.fork()).compress(policy)
    assert kept(first.read(0)) == NEWEST
    second, compiles = root.fork(), llm.stats().compiles
    score.weight[...] = -np.ones(1, np.float32)
    second.compress(policy)
    assert kept(second.read(0)) == OLDEST
    assert llm.stats().compiles == compiles
    llm.sleep()
    assert (kept(first.read(0)), kept(second.read(0))) == (NEWEST, OLDEST)


@pytest.mark.slow
@pytest.mark.parametrize("library", [jnp, np], ids=["traced", "recorded"])
def test_a_replayed_transform_is_what_it_was(library):
    llm, factor = llama(), np.zeros(1, np.float32)
    context = llm.context(TOKENS[:47])
    context.transform(lambda layer, keys, values: (keys, library.asarray(values) * factor))
    factor += 1
    llm.sleep()
    want = oracle.logits(TOKENS, [(47, scaled(0))], tiny("llama"))[-1]
    assert_logits(context.fork().extend(TOKENS[47:]), want)
    llm.update_weights(tiny("llama"))
    if library is jnp:
        assert_logits(context.extend(TOKENS[47:]), want)
    else:
        with pytest.raises(ValueError, match="JAX cannot trace it"):
            context.extend(TOKENS[47:])


@pytest.mark.slow
def test_a_logits_processor_is_read_for_each_request_and_then_no_more():
    llm, bias = llama(), np.zeros(256, np.float32)
    params, futures = greedy(3, logits_processor=lambda ids, count, logits: logits + bias), []
    for token in (7, 9):
        bias[:] = 1e4 * (np.arange(256) == token)
        futures.append(llm.submit(TOKENS[:4], params))
    bias[:] = 0
    assert [x.result().outputs[0].token_ids for x in futures] == [[7] * 3, [9] * 3]


@pytest.mark.slow
def test_a_window_that_a_rewind_had_shortened_is_transformed_as_it_was():
    llm, tokens, factor = engine(retention=jp.KeepWindow(rewind=8)), ids(1, 66), [0.5]
    context = llm.context(tokens[:65])
    context.rewind(60)
    context.transform(lambda layer, keys, values: (keys, values * factor[0]))
    held, factor[0] = len(context.read(0).keys), 1.0
    llm.sleep()
    assert len(context.read(0).keys) > held
    assert_logits(context.extend(tokens[60:]), oracle.logits(tokens, [(60, scaled(0.5))])[-1])


@pytest.mark.slow
def test_a_retention_is_what_it_was_when_its_llm_was_made():
    score = ByPosition()
    first = llama(retention=jp.TopTokens(8, score))
    score.weight[...] *= -1
    second = llama(retention=jp.TopTokens(8, score))
    assert [kept(x.context(TOKENS).read(0)) for x in (first, second)] == [NEWEST, OLDEST]


@pytest.mark.slow
def test_a_page_policy_is_what_it_was_when_its_llm_was_made(tmp_path):
    sign = [1.0]
    policy = jp.TopPages(2, lambda pages: sign[0] * pages.starts, interval=48)
    first = llama(retention=policy)
    sign[0] = -1.0
    second = llama(retention=policy)
    first.sleep()
    contexts = [x.context(TOKENS) for x in (first, second)]
    assert [x.read(0).positions[::16].tolist() for x in contexts] == [[16, 32], [0, 32]]
    contexts[0].save(tmp_path)
    with pytest.raises(jp.CheckpointError, match="retention"):
        second.restore(tmp_path)


@pytest.mark.slow
def test_the_pure_functions_take_a_score_s_arrays_as_data():
    @dataclasses.dataclass
    class Unhashable:
        weight: np.ndarray

        def __call__(self, tokens):
            return tokens.positions * self.weight

    model, score = tiny("llama"), Unhashable(np.ones(1, np.float32))
    (plain := paged(model, num_pages=24)).feed(0, TOKENS)
    traced = jax.jit(lambda kv, module: kv.compress(0, jp.TopTokens(8, module))[0])
    for weight, want in ((1.0, NEWEST), (-1.0, OLDEST)):
        score.weight[:] = weight
        assert kept(plain.kv.compress(0, jp.TopTokens(8, score))[0].read(0, 0)) == want
        assert kept(traced(plain.kv, ByPosition(weight)).read(0, 0)) == want
        serving = paged(model, num_pages=24, retention=jp.TopTokens(8, score, interval=48)).kv
        (driver := Driver(model, serving)).feed(0, TOKENS)
        assert kept(driver.kv.read(0, 0)) == want
