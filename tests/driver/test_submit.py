"""Futures, threads and Ctrl-C. Events order the threads, and a timeout only ends a hang."""

import concurrent.futures
import gc
import multiprocessing
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import jax
import pytest
from jax.stages import Lowered

import jaxpaged as jp
from tests.support import (
    DATA,
    after_calls,
    assert_follows_oracle,
    assert_logits,
    assert_no_page_lost,
    engine,
    fresh,
    greedy,
    ids,
    runner_of,
    spy_on,
    tiny,
    with_letters,
)

PROMPT, OTHER = ids(0, 20), ids(1, 9)
HANG = 120  # seconds


class Gate:
    """Stops the threads that call it until it is opened."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()
        self.open, self.was_passed = self._opened.set, False

    def __call__(self, *_):
        self._reached.set()
        opened, self.was_passed = self._opened.wait(HANG), True
        assert opened

    def wait_for_a_thread(self):
        assert self._reached.wait(HANG)


def in_thread(function, *arguments):
    pool = concurrent.futures.ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def hold_between_steps(llm):
    """Until the gate opens, our own thread is the driver, and takes no step."""
    future = llm.submit([5], greedy(1), on_update=(gate := Gate()))
    gate.wait_for_a_thread()
    return gate, future


def count_starts(llm, monkeypatch):
    """Returns a function that waits until one more call has joined the queue."""
    start, started = llm._loop.start, threading.Semaphore(0)
    monkeypatch.setattr(llm._loop, "start", lambda call: (start(call), started.release()))
    return lambda: started.acquire(timeout=HANG) or pytest.fail("no call came")


def assert_unharmed(future, prompt, count):
    [output] = future.result(HANG).outputs
    assert len(output.token_ids) == count
    assert_follows_oracle(prompt, output, greedy=True)


def join_background():
    for thread in threading.enumerate():
        if thread.name == "jaxpaged":
            thread.join(HANG)
            assert not thread.is_alive()


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    return jp.load_model(with_letters(tmp_path_factory.mktemp("letters")))


@pytest.mark.parametrize("from_context", [False, True])
def test_submit_equals_generate(llm, from_context):
    params = jp.SamplingParams(temperature=3, seed=7, n=2, max_tokens=12, ignore_eos=True)
    prompt = llm.context(PROMPT) if from_context else PROMPT
    got, [want] = llm.submit(prompt, params).result(HANG), llm.generate(prompt, params)
    assert got.prompt_token_ids == PROMPT
    assert [x.token_ids for x in got.outputs] == [x.token_ids for x in want.outputs]
    assert got.outputs[0].token_ids != got.outputs[1].token_ids
    for output in got.outputs:
        assert_follows_oracle(PROMPT, output)


def test_bad_arguments_raise_at_once(llm):
    with pytest.raises(TypeError, match="on_update must be a function, not str"):
        llm.submit(PROMPT, on_update="print")
    with pytest.raises(ValueError, match="the prompt is empty"):
        llm.submit([])


def test_gains_add_up_to_the_whole(letters):
    llm, gains = engine(letters), []
    options = {"temperature": 5, "seed": 0, "n": 6, "max_tokens": 12, "ignore_eos": True}
    free = llm.generate(PROMPT, jp.SamplingParams(**options))[0].outputs
    # One ends at its first token. Another has text held back in vain, and ends at a string of two.
    stop = [free[0].text[0], free[1].text[4:6], free[1].text[1:3] + "?"]
    params = jp.SamplingParams(**options, stop=stop, logprobs=2, prompt_logprobs=1)
    whole = llm.submit(PROMPT, params, on_update=gains.append).result(HANG)

    assert [x.text for x in whole.outputs[:2]] == ["", free[1].text[:4]]
    assert {x.finish_reason for x in whole.outputs} == {"stop", "length"}
    assert len(gains) >= 12
    assert len(whole.prompt_logprobs) == len(PROMPT)
    assert [x.prompt_logprobs for x in gains] == [whole.prompt_logprobs] + [None] * (len(gains) - 1)
    for index, output in enumerate(whole.outputs):
        parts = [gain.outputs[index] for gain in gains]
        assert "".join(x.text for x in parts) == output.text
        for field in ("token_ids", "logprobs", "top_logprobs"):
            assert [y for x in parts for y in getattr(x, field)] == getattr(output, field)
        *earlier, last = [x for x in parts if x.text or x.token_ids or x.finish_reason]
        assert last.finish_reason == output.finish_reason
        assert not any(x.finish_reason for x in earlier)
    assert_no_page_lost(llm)


def test_a_request_cancelled_before_its_start_computes_nothing(llm):
    gate, _ = hold_between_steps(llm)
    computed, gains = llm.stats().prefill_tokens, []
    unwanted = llm.submit(PROMPT, greedy(8), on_update=gains.append)
    wanted = llm.submit(OTHER, greedy(8))
    assert unwanted.cancel()
    gate.open()
    assert not concurrent.futures.wait([unwanted, wanted], HANG).not_done
    assert_unharmed(wanted, OTHER, 8)
    assert (gains, llm.stats().prefill_tokens) == ([], computed + len(OTHER))


@pytest.mark.parametrize("after", [1, 5])
def test_cancelling_a_running_request_frees_its_pages(after):
    llm, gate, gains = engine(prefix_cache=False), Gate(), []

    def on_update(gain):
        gains.append(gain)
        if len(gains) == after:
            gate()

    future = llm.submit(PROMPT, greedy(100, n=6), on_update=on_update)
    gate.wait_for_a_thread()
    total = llm.stats().total_pages
    assert llm.stats().free_pages != total
    assert future.cancel()
    assert llm.stats().free_pages == total
    gate.open()
    assert_unharmed(llm.submit(OTHER, greedy(8)), OTHER, 8)
    assert len(gains) == after
    assert_no_page_lost(llm)


@pytest.mark.parametrize("error", [ZeroDivisionError(), SystemExit()])
def test_an_on_update_that_raises_fails_only_its_request(llm, error):
    def on_update(gain):
        gains.append(gain)
        if len(gains) == 3:
            raise error

    gains, (gate, _) = [], hold_between_steps(llm)
    bad, good = llm.submit(PROMPT, greedy(30), on_update=on_update), llm.submit(OTHER, greedy(12))
    gate.open()
    assert bad.exception(HANG) is error
    assert_unharmed(good, OTHER, 12)
    assert len(gains) == 3


@pytest.mark.parametrize("wait", [lambda llm: llm.generate(OTHER), jp.LLM.sleep, jp.LLM.close])
def test_a_callback_that_would_wait_for_its_own_llm_is_refused(llm, wait):
    other = llm.submit(OTHER, greedy(12))
    future = llm.submit(PROMPT, greedy(4), on_update=lambda _: wait(llm))
    with pytest.raises(RuntimeError, match="a callback cannot wait"):
        future.result(HANG)
    assert_unharmed(other, OTHER, 12)


def test_a_callback_may_submit(llm):
    more = []
    first = llm.submit(
        PROMPT, greedy(1), on_update=lambda _: more.append(llm.submit(OTHER, greedy(4)))
    )
    assert_unharmed(first, PROMPT, 1)
    assert_unharmed(more[0], OTHER, 4)


def test_an_error_that_reaches_our_thread_leaves_no_future_hanging(llm):
    gate, first = hold_between_steps(llm)
    first.add_done_callback(lambda _: sys.exit())  # Which a future does not catch.
    second = llm.submit(PROMPT, greedy(8))
    gate.open()
    assert isinstance(second.exception(HANG), SystemExit)
    assert_unharmed(llm.submit(OTHER, greedy(4)), OTHER, 4)


def test_a_future_does_not_keep_its_llm_alive():
    llm = engine()
    runner, future = weakref.ref(runner_of(llm)), llm.submit(PROMPT, greedy(2))
    assert_unharmed(future, PROMPT, 2)
    join_background()
    del llm
    gc.collect()
    assert runner() is None


def test_sleep_waits_for_futures_and_close_cancels_them():
    llm = engine()
    future = llm.submit(PROMPT, greedy(12))
    llm.sleep()
    assert_unharmed(future, PROMPT, 12)
    assert llm.stats().prefill_tokens == len(PROMPT)

    future = llm.submit(PROMPT, greedy(100), on_update=(gate := Gate()))
    gate.wait_for_a_thread()
    future.add_done_callback(lambda _: gate.open())
    llm.close()
    assert future.cancelled()
    with pytest.raises(ValueError, match="this LLM is closed"):
        llm.submit(PROMPT)
    join_background()


def test_threads_take_the_steps_of_one_call(llm, monkeypatch):
    prompts = [ids(seed, 7) for seed in range(4)]
    gate, _ = hold_between_steps(llm)
    spies = [spy_on(monkeypatch, name) for name in ("forward", "decode")]
    wait_for_a_call = count_starts(llm, monkeypatch)
    futures = [in_thread(lambda x: llm.generate(x, greedy(10))[0], x) for x in prompts]
    for _ in prompts:
        wait_for_a_call()
    gate.open()
    for prompt, future in zip(prompts, futures, strict=True):
        assert_unharmed(future, prompt, 10)
    assert [spy.calls for spy in spies] == [1, 9]


def test_one_threads_64_bit_mode_does_not_reach_the_shared_steps(llm, monkeypatch):
    modes = []
    spy_on(monkeypatch, "decode", lambda *_: modes.append(jax.config.jax_enable_x64))
    with jax.enable_x64(True):
        [result] = llm.generate(PROMPT, greedy(4))
    assert modes == [False] * 3
    assert_follows_oracle(PROMPT, result.outputs[0], greedy=True)


@pytest.mark.parametrize("name", ["gemma4-dense", pytest.param("llama", marks=pytest.mark.slow)])
@pytest.mark.parametrize("edits", [True, False])
def test_closing_a_context_that_another_thread_uses_harms_nobody(name, edits, monkeypatch):
    model = tiny(name)
    llm = engine(model, num_pages=24) if name == "llama" else engine()
    context, gate, gains = llm.context(PROMPT), Gate(), []
    first, _ = hold_between_steps(llm)
    computed = llm.stats().prefill_tokens
    other = llm.submit(OTHER, greedy(12), on_update=lambda _: len(gains) == 3 and gate())
    llm.submit([7], greedy(12), on_update=gains.append)
    wait_for_a_call = count_starts(llm, monkeypatch)
    use = context.generate if edits else lambda x: llm.generate(context, x)[0].outputs[0]
    reply = in_thread(use, greedy(12))
    wait_for_a_call()
    first.open()
    gate.wait_for_a_thread()
    context.close()
    gate.open()

    assert_follows_oracle(PROMPT, reply.result(HANG), model, greedy=True)
    assert_follows_oracle(OTHER, other.result(HANG).outputs[0], model, greedy=True)
    assert llm.stats().prefill_tokens == computed + len(OTHER) + 1  # So nothing was reset.
    join_background()
    assert_no_page_lost(llm)


def test_an_edit_of_a_context_that_is_closed_while_it_waits_is_refused(llm, monkeypatch):
    context = llm.context(PROMPT)
    gate, _ = hold_between_steps(llm)
    wait_for_a_call = count_starts(llm, monkeypatch)
    edit = in_thread(context.extend, OTHER)
    wait_for_a_call()
    context.close()
    other = llm.submit(OTHER, greedy(4))
    gate.open()
    with pytest.raises(ValueError, match="this context is closed"):
        edit.result(HANG)
    assert_unharmed(other, OTHER, 4)


def test_an_edit_retried_at_once_after_ctrl_c_starts_from_the_old_context(llm, monkeypatch, ctrl_c):
    """The driver has looked for dropped calls, and only then is the first edit dropped."""
    context, loop = llm.context(PROMPT), llm._loop
    drop, admit, late = loop.drop, loop._dispatcher.admit, []
    with monkeypatch.context() as patch:
        patch.setattr(type(loop), "drop", late.append)
        after_calls(patch, "forward", 1, ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            context.extend(ids(2, 100))
    monkeypatch.setattr(loop._dispatcher, "admit", lambda: (late and drop(late.pop()), admit()))
    assert_logits(context.extend(OTHER), fresh(PROMPT + OTHER)[-1])
    assert context.token_ids == PROMPT + OTHER


@pytest.fixture
def endless_compile(monkeypatch):
    """A step's program does not compile until this gate is opened."""
    gate, compile = Gate(), Lowered.compile
    monkeypatch.setattr(Lowered, "compile", lambda program: (gate(), compile(program))[1])
    yield gate
    gate.open()


@pytest.mark.parametrize("who_compiles", ["generate", "warmup", "submit"])
def test_ctrl_c_is_heard_while_a_shape_compiles(llm, ctrl_c, endless_compile, who_compiles):
    def submit_and_interrupt():
        endless_compile.wait_for_a_thread()
        futures.append(llm.submit(OTHER, greedy(8)))
        ctrl_c()

    futures = []
    if who_compiles == "submit":
        futures.append(llm.submit(OTHER, greedy(8)))
        endless_compile.wait_for_a_thread()
        start = llm._loop.start
        llm._loop.start = lambda call: (start(call), in_thread(ctrl_c))
    with pytest.raises(KeyboardInterrupt):
        if who_compiles != "submit":
            in_thread(submit_and_interrupt)
        llm.warmup() if who_compiles == "warmup" else llm.generate(PROMPT, greedy(8))
    assert not endless_compile.was_passed and not futures[0].done()
    vars(llm._loop).pop("start", None)
    endless_compile.open()
    assert_unharmed(futures[0], OTHER, 8)
    assert_follows_oracle(PROMPT, llm.generate(PROMPT, greedy(8))[0].outputs[0], greedy=True)


def test_ctrl_c_while_jax_hashes_a_model_is_no_value_error(llm, ctrl_c, monkeypatch):
    """JAX turns whatever a static argument's hash raises into a ValueError."""
    structure, pending = type(runner_of(llm).model.structure), [ctrl_c]

    def interrupting(method):
        return lambda *arguments: (pending and pending.pop()(), method(*arguments))[1]

    llm.generate(PROMPT, greedy(2))
    for name in ("__hash__", "__eq__"):
        monkeypatch.setattr(structure, name, interrupting(getattr(structure, name)))
    with pytest.raises(KeyboardInterrupt):
        engine().generate(PROMPT, greedy(8))
    assert_follows_oracle(OTHER, llm.generate(OTHER, greedy(4))[0].outputs[0], greedy=True)


def test_ctrl_c_in_the_driving_thread_hands_the_others_on(llm, ctrl_c, monkeypatch):
    def act(calls, *_):
        if calls == 2:
            futures.append(llm.submit(OTHER, greedy(12)))
        if calls == 6:
            assert threading.current_thread() is threading.main_thread()
            ctrl_c()

    futures = []
    spy_on(monkeypatch, "decode", act)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPT, greedy(30))
    assert_unharmed(futures[0], OTHER, 12)
    assert llm.stats().prefill_tokens == len(PROMPT) + len(OTHER)


@pytest.mark.slow
def test_a_step_compiles_once_and_off_the_main_thread():
    def listen(event, duration_secs, fun_name="", **_):
        if event.endswith("/backend_compile_duration") and fun_name[4:-1] in ("forward", "decode"):
            compiled.append((fun_name[4:-1], threading.current_thread().name))

    compiled, llm = [], engine(num_pages={"sliding": 13, "global": 23})  # No other test's shape.
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        llm.generate(PROMPT, greedy(4))
        llm.submit(OTHER, greedy(4)).result(HANG)
        llm.sleep()
        llm.generate(PROMPT, greedy(4))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled == [("forward", "jaxpaged-compile"), ("decode", "jaxpaged-compile")]


EXITING = """
import threading
from tests.support import engine, greedy

def again(_=None):
    try:
        llm.submit([5], greedy(300), on_update=lambda _: running.set()).add_done_callback(again)
    except RuntimeError as error:
        print(error)

llm, running = engine(), threading.Event()
futures = [llm.submit([6], greedy(300)) for _ in range(2)]
again()
running.wait()
"""


@pytest.mark.slow
def test_a_process_with_futures_outstanding_exits_cleanly():
    command, root = [sys.executable, "-c", EXITING], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=HANG)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "cannot submit a request while the interpreter exits\n"


def test_a_reply_does_not_wait_for_a_younger_long_prompt(llm):
    each = llm.generate_each([ids(3, 8), ids(4, 300)], greedy(3))
    before = llm.stats().prefill_tokens
    assert next(each)[0] == 0
    assert llm.stats().prefill_tokens - before < 200
    each.close()


def test_a_later_request_does_not_wait_for_all_the_samples_of_an_earlier_one(llm):
    drawn, later = [], concurrent.futures.Future()

    def on_update(gain):
        drawn.extend(token for output in gain.outputs for token in output.token_ids)
        if len(drawn) >= 24 and not (later.running() or later.done()):
            later.set_running_or_notify_cancel()
            future = llm.submit(ids(1, 5), greedy(1))
            future.add_done_callback(lambda _: later.set_result(len(drawn)))

    many = llm.submit(ids(0, 5), greedy(30, n=8), on_update=on_update)
    assert later.result(HANG) < 50
    outputs = many.result(HANG).outputs
    assert_follows_oracle(ids(0, 5), outputs[0], greedy=True)
    assert [x.token_ids for x in outputs] == [outputs[0].token_ids] * 8


def test_a_salt_divides_the_prefix_cache(llm):
    salts = ["a", "b", None, "a", "b", None]
    futures = (llm.submit(ids(0, 20), greedy(2), cache_salt=x) for x in salts)
    assert [x.result(HANG).num_cached_tokens for x in futures] == [0, 0, 0, 19, 19, 19]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_spawn(llm):
    context, kv = llm.context(ids(0, 5)), runner_of(llm).cache.kv
    calls = [
        lambda: llm.generate(ids(0, 5)),
        lambda: llm.submit(ids(0, 5)),
        lambda: context.extend([5]),
        context.fork,
        engine,
        lambda: jp.load_model(DATA / "llama"),
        lambda: jp.step(tiny(), kv, None),
        lambda: kv.fork(0, 1),
        lambda: kv.read(0, 0),
    ]

    def child():
        for call in calls:
            with pytest.raises(RuntimeError, match="spawn"):
                call()

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(HANG)
    process.kill()
    assert process.exitcode == 0


LAST_HOLDER = """
import threading, time, weakref
from tests.support import engine, greedy, tiny

def free_slowly():
    time.sleep(0.5)
    print(threading.current_thread().name)

llm, dropped = engine(tiny("llama")), threading.Event()
weakref.finalize(llm._loop, free_slowly).atexit = False
future = llm.submit([5], greedy(1))
future.add_done_callback(lambda _: dropped.wait())
future.result()
del llm, future
dropped.set()
time.sleep(0.2)
"""


@pytest.mark.slow
def test_a_process_waits_for_the_thread_that_frees_a_dropped_llm():
    done = subprocess.run([sys.executable, "-c", LAST_HOLDER], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "jaxpaged\n"), done.stderr
