"""Sleeping, shared and partly updated weights, and the progress line, through ``LLM``."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpaged as jp
from tests.support import (
    assert_follows_oracle,
    assert_logits,
    assert_same_tree,
    engine,
    fresh,
    greedy,
    ids,
    runner_of,
    spy_on,
    tiny,
)
from tests.terminal import attach_terminal

PROMPT = ids(0, 40)


def live_buffers():
    gc.collect()
    return {x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays()}


def bytes_since(before):
    return sum(size for pointer, size in live_buffers().items() if pointer not in before)


def pointers(tree):
    return [x.unsafe_buffer_pointer() for x in jax.tree.leaves(tree)]


def pool_bytes(llm):
    return sum(x.nbytes for x in jax.tree.leaves(runner_of(llm).cache.kv.pools))


def trained():
    """The model with other MLPs, and the state that has only those."""
    graph, mlps, rest = nnx.split(tiny(), nnx.PathContains("mlp"), ...)
    mlps = jax.tree.map(lambda x: x * 0.5, mlps)
    return nnx.merge(graph, mlps, rest), mlps


def reply(llm, prompt=PROMPT):
    return llm.generate(prompt, greedy(6))[0].outputs[0]


def test_asleep_it_holds_its_weights_and_little_else():
    _, state = trained()
    held = jax.live_arrays()  # So that no new buffer takes the address of an old one.
    before = live_buffers()
    llm = engine(copy_weights=False)
    pools, contexts = pool_bytes(llm), [llm.context(PROMPT), llm.context([5])]
    reply(llm)
    assert bytes_since(before) >= pools

    llm.sleep()
    assert bytes_since(before) < 0.05 * pools
    contexts.pop().close()
    llm.clear_cache()
    llm.update_weights(state)
    assert llm.stats().free_pages == llm.stats().total_pages
    assert bytes_since(before) < 0.05 * pools

    llm.wake()
    assert bytes_since(before) >= pools
    del held


def test_after_sleep_a_context_recomputes_and_cached_prefixes_are_gone(llm):
    with llm.context(PROMPT) as context:
        reply(llm, ids(1, 40))
        llm.sleep()
        computed = llm.stats().prefill_tokens
        assert_logits(context.logits, fresh(PROMPT)[-1])
        assert llm.stats().prefill_tokens == computed + len(PROMPT)
        assert llm.generate(ids(1, 40), greedy(1))[0].num_cached_tokens == 0
        llm.sleep()
        assert_follows_oracle(PROMPT, context.generate(greedy(6)), greedy=True)


def test_sleep_lets_a_future_finish(llm):
    future = llm.submit(PROMPT, greedy(30))
    llm.sleep()
    assert_follows_oracle(PROMPT, future.result(60).outputs[0], greedy=True)
    assert llm.stats().prefill_tokens == len(PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("copy_weights", [pytest.param(True, marks=pytest.mark.long), False])
def test_a_round_of_training_compiles_nothing_after_warmup(caplog, copy_weights):
    model, state = trained()
    jax.clear_caches()
    llm = engine(copy_weights=copy_weights)
    llm.warmup()
    context = llm.context(PROMPT)
    with jax.log_compiles():
        for weights in (None, model, state):
            llm.sleep()
            if weights is not None:
                llm.update_weights(weights)
            llm.wake()
            output = reply(llm, context)
    assert "Compiling" not in caplog.text
    assert_follows_oracle(PROMPT, output, model, greedy=True)


@pytest.mark.parametrize("copy_weights", [True, False])
def test_weights_are_shared_only_when_asked(copy_weights):
    llm, (model, state) = engine(copy_weights=copy_weights), trained()
    for given, update in [(tiny(), None), (model, state), (tiny(), tiny())]:
        if update is not None:
            llm.update_weights(update)
        served = runner_of(llm).model.leaves
        shared = {a == b for a, b in zip(pointers(served), pointers(given), strict=True)}
        assert shared == {not copy_weights}
        assert_follows_oracle(PROMPT, reply(llm), given, greedy=True)


def test_a_partial_update_reaches_contexts_and_the_module_but_not_the_callers(llm):
    (model, state), original = trained(), jax.tree.map(np.array, jax.tree.leaves(tiny()))
    with llm.context(PROMPT) as context:
        before = context.logits
        llm.update_weights(state)
        assert_logits(context.logits, fresh(PROMPT, model)[-1])
        assert np.abs(context.logits - before).max() > 0.1
    assert_same_tree(jax.tree.leaves(llm.model), jax.tree.leaves(model))
    assert_same_tree(jax.tree.leaves(tiny()), original)


def test_a_refused_update_changes_nothing(llm):
    _, state = trained()
    state["head"] = {"weight": jnp.zeros(3)}
    reply(llm)
    with pytest.raises(ValueError, match="no such weight"):
        llm.update_weights(state)
    [result] = llm.generate(PROMPT, greedy(6))
    assert result.num_cached_tokens > 0
    assert_follows_oracle(PROMPT, result.outputs[0], greedy=True)


@pytest.mark.parametrize(
    ("call", "program", "line"),
    [
        (lambda llm: llm.generate(PROMPT, greedy(8, n=2)), "decode", r"generating: .* [1-9]/16"),
        (lambda llm: llm.score(PROMPT * 2), "forward", r"reading: .* 32/80"),
    ],
    ids=["generating", "reading"],
)
def test_a_call_shows_how_far_it_is_and_leaves_nothing(monkeypatch, call, program, line):
    terminal = attach_terminal(monkeypatch, is_tty=False)
    spy = spy_on(monkeypatch, program, lambda calls, *_: calls == 2 and terminal.wait_for(line))
    call(engine(progress=True))
    assert spy.calls >= 2
    assert not any(terminal.lines())


@pytest.mark.slow
def test_a_new_shape_shows_as_compiling(monkeypatch):
    terminal = attach_terminal(monkeypatch)
    llm = engine(num_pages={"sliding": 13, "global": 25})  # Which no other test has compiled.
    loaded = terminal.tell()
    reply(llm)
    assert "compiling" in terminal.getvalue()[loaded:]
    assert not any(terminal.lines())


def test_progress_false_is_silent_on_a_terminal(monkeypatch):
    terminal = attach_terminal(monkeypatch)
    reply(engine(progress=False))
    assert terminal.getvalue() == ""
    with pytest.raises(TypeError, match="progress must be True, False or None"):
        jp.LLM(tiny(), progress="yes")
