"""Whose replies keep flowing while prompts arrive. Steps are counted, and nothing is timed."""

import dataclasses

import pytest

import jaxpaged as jp
from jaxpaged.device import machine
from tests.driver.test_submit import HANG, Gate, count_starts, hold_between_steps, in_thread
from tests.support import (
    after_calls,
    assert_follows_oracle,
    assert_no_page_lost,
    engine,
    greedy,
    ids,
    spy_on,
    with_letters,
)

SHORT, LONG = ids(0, 4), ids(1, 70)
PACED, FULL = 8, 32  # Tokens in a step of two sequences.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jp.load_model(with_letters(tmp_path_factory.mktemp("letters")))


@pytest.fixture
def llm(model):
    with machine.assume(dataclasses.replace(machine.current(), weight_bound_rows=2)):
        llm = engine(model)
    yield llm
    assert_no_page_lost(llm)


@pytest.fixture
def mixed(monkeypatch):
    """The tokens of each step that holds a reply's token and a part of a prompt."""
    sizes = []

    def note(calls, model, kv, batch, *_):
        if batch.counts[0] == 1 and batch.counts.max() > 1:
            sizes.append(batch.counts.sum())

    spy_on(monkeypatch, "forward", note)
    return sizes


def test_a_stream_bounds_the_steps_of_a_prompt_and_changes_no_result(llm, mixed):
    [whole] = llm.generate(SHORT, greedy(20))[0].outputs
    stream = llm.stream(SHORT, greedy(20))
    first = next(stream)
    assert_follows_oracle(LONG, llm.generate(LONG, greedy(3))[0].outputs[0], greedy=True)
    assert first + "".join(stream) == whole.text
    assert mixed == [PACED] * 10


@pytest.mark.parametrize(("on_update", "most"), [(None, FULL), (id, PACED)])
def test_one_threads_futures_are_a_batch_unless_they_stream(
    llm, mixed, monkeypatch, on_update, most
):
    after_calls(monkeypatch, "decode", 1, gate := Gate())
    reply = llm.submit(SHORT, greedy(20), on_update=on_update)
    gate.wait_for_a_thread()
    prompt = llm.submit(LONG, greedy(1))
    gate.open()
    reply.result(HANG), prompt.result(HANG)
    assert max(mixed) == most


def test_another_threads_prompt_does_not_stall_a_reply(llm, mixed, monkeypatch):
    after_calls(monkeypatch, "decode", 1, gate := Gate())
    reply = in_thread(llm.generate, SHORT, greedy(20))
    gate.wait_for_a_thread()
    prompt = llm.submit(LONG, greedy(1))
    gate.open()
    reply.result(HANG), prompt.result(HANG)
    assert max(mixed) == PACED


def test_threads_that_ask_together_take_full_steps(llm, mixed, monkeypatch):
    gate, _ = hold_between_steps(llm)
    wait_for_a_start, calls = count_starts(llm, monkeypatch), []
    for prompt in (SHORT, LONG):
        calls.append(in_thread(llm.generate, prompt, greedy(9)))
        wait_for_a_start()
    gate.open()
    assert all(call.result(HANG) for call in calls)
    assert max(mixed) == FULL


def test_generate_each_is_one_batch_though_it_reads_as_it_goes(llm, mixed):
    ahead = 2 * llm.settings["max_seqs"]
    items = [(SHORT, greedy(30)), *[([5 + index], greedy(2)) for index in range(ahead)], LONG]
    assert len(list(llm.generate_each(items, greedy(1)))) == len(items)
    assert max(mixed) == FULL
