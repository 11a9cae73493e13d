"""Mixed requests and threads on small pools: `make soak`, and a short form in the tests."""

import argparse
import collections
import concurrent.futures
import contextlib
import faulthandler
import itertools
import multiprocessing
import random
import signal
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import psutil

import jaxpaged as jp
from jaxpaged.engine import compression_schedule
from jaxpaged.engine.runner import programs
from jaxpaged.scores import H2O, ExpectedAttention, KeyDiff, SnapKV, Streaming
from tests.methods import oracle
from tests.methods.scenarios import halve, uneven_mask
from tests.support import (
    Spy,
    assert_logits,
    assert_no_page_lost,
    engine,
    fresh,
    ids,
    noisy,
    tiny,
    with_letters,
)

STEMS = [ids(seed, 120) for seed in range(3)]
MIX = {"generate": 40, "context": 8, "fork": 8, "extend": 10, "rewind": 8, "reply": 8, "close": 6}
MIX |= {"stream": 8, "interrupt": 3, "save": 0.5, "restore": 0.5}
MIX |= {"submit": 12, "cancel": 5, "threads": 4, "sleep": 4, "crowd": 10}
EDITS = {"compress": 6, "transform": 2, "keep": 3, "scores": 1}
BLOCK = 500  # Requests between two measurements.
ROUND = 50  # Requests between two checks that every page is free.
ON_A_CONTEXT = {"fork", "extend", "rewind", "reply", "close", "threads", "save", *EDITS}
COMPETING = {"head_share": 0, "layer_share": 0.25}
# An edit forks its context where a window slides, and borrows its slot where none does.
# Each setup is a model and its engine's settings. Under a retention, edits themselves preempt.
SETUPS = {
    "sliding": ("gemma4-dense", {"num_pages": {"sliding": 12, "global": 24}}),
    "global": ("llama", {"num_pages": 24}),
    "interval": (
        "llama",
        {"page_size": 4, "num_pages": 16, "retention": jp.TopTokens(16, KeyDiff(), interval=8)},
    ),
    "prompt": (
        "gemma4-dense",
        {"num_pages": {"sliding": 12, "global": 14}, "retention": jp.TopTokens(24, SnapKV(8, 1))},
    ),
    "hybrid": ("qwen3.5", {"num_pages": {"global": 24, "recurrent": 7}}),
    "hybrid-interval": (
        "lfm2",
        {
            "page_size": 4,
            "num_pages": {"global": 16, "recurrent": 12},
            "retention": jp.TopTokens(16, KeyDiff(), interval=8),
        },
    ),
    "hybrid-uncached": (
        "lfm2",
        {"num_pages": 16, "retention": jp.TopTokens(24, SnapKV(8, 1)), "prefix_cache": False},
    ),
    "sinks": ("gpt-oss", {"num_pages": {"sliding": 12, "global": 24}}),
    "uneven": (
        "llama",
        {"num_pages": 16, "retention": jp.TopTokens(0.3, ExpectedAttention(8), **COMPETING)},
    ),
}
# These have a draft too: their own model with noise in its weights, so that some guesses are wrong.
GUESSING = ("sliding", "global", "interval", "hybrid")
SETUPS |= {f"{name}-guessing": SETUPS[name] for name in GUESSING}


class Truth(list):
    """The tokens that a context should have, with its edits as the oracle takes them."""

    def __init__(self, tokens, edits=()):
        super().__init__(tokens)
        self.edits = list(edits)

    def __add__(self, more):
        return Truth([*self, *more], self.edits)

    def copy(self):
        return Truth(self, self.edits)


class Soak:
    """Beside each context it keeps a ``Truth``."""

    def __init__(self, folder, name, checked, mix=MIX | EDITS):
        model, options = SETUPS[name]
        self.folder, self.model, self.checked, self.mix = Path(folder), tiny(model), checked, mix
        if name.endswith("-guessing"):
            options = options | {"speculate": jp.Draft(noisy(model))}
        # So that these short sequences pass the lengths at which a hybrid takes snapshots.
        with mock.patch.object(compression_schedule, "SNAPSHOT_INTERVAL", 40):
            self.llm = engine(with_letters(self.folder, model=model), **options)
        policy = options.get("retention")
        self.after_prompt = policy if policy and policy.interval == "prompt" else None
        self.at_intervals = policy if policy and policy.interval != "prompt" else None
        self.contexts, self.streams, self.futures, self.saved = [], [], [], None
        self.done = collections.Counter()

    def run(self, requests, seed):
        for number in range(requests // ROUND):
            self.may_sleep = number % 2 == 1  # New pools would hide a page that was lost.
            self.run_round(f"{seed} {number}")

    def run_round(self, seed):
        mix = self.mix if self.may_sleep else self.mix | {"sleep": 0}
        kinds = random.Random(seed).choices(list(mix), list(mix.values()), k=ROUND)
        for index, kind in enumerate(kinds):
            self.rng = random.Random(f"{seed} {index}")  # Whichever thread won the last race.
            if not self.contexts and kind in ON_A_CONTEXT:
                kind = "context"
            try:
                getattr(self, kind)()
                self.done[kind] += 1
            except jp.OutOfPages:
                self.done["out of pages"] += 1
                self.verify_contexts()
                self.close()
            del self.contexts[:-3]  # Left to the garbage collector.
        while self.futures:
            self.verify_future(*self.futures.pop(0))
        self.verify_contexts()
        self.contexts, self.streams = [], []
        assert_no_page_lost(self.llm)

    def tokens(self, most):
        return ids(self.rng.getrandbits(32), self.rng.randint(1, most))

    def prompt(self):
        stem = self.rng.choice(STEMS)[: self.rng.choice([0, 20, 48, 70, 120])]
        return self.as_prompt(stem + self.tokens(30))

    def as_prompt(self, tokens):
        return Truth(tokens, [(len(tokens), self.after_prompt)] if self.after_prompt else [])

    def params(self, n=1, most=24):
        options = {
            "temperature": self.rng.choice([0, 2]),
            "top_k": self.rng.choice([0, 20]),
            "n": n,
        }
        return jp.SamplingParams(
            max_tokens=self.rng.randint(1, most), seed=self.rng.getrandbits(32), **options
        )

    def fresh(self, tokens):
        if tokens.edits or self.at_intervals:
            return oracle.logits(tokens, tokens.edits, self.model, self.at_intervals)
        return fresh(tokens, self.model)

    def pick(self):
        return self.rng.choice(self.contexts)

    def verify(self, prompt, params, outputs, always=False):
        """Each token is what a fresh run draws, unless two were within rounding of each other."""
        is_checked = self.rng.random() < self.checked or always
        for sample, output in enumerate(outputs if is_checked else ()):
            count = len(output.token_ids)
            logits = np.zeros((24, 256), np.float32)
            logits[:count] = self.fresh(prompt + output.token_ids)[len(prompt) - 1 : -1]
            chosen = np.arange(count), output.token_ids
            want = np.asarray(jax.nn.log_softmax(logits))[chosen]
            np.testing.assert_allclose(output.logprobs, want, rtol=0, atol=1e-3)
            logits[chosen] += 1e-3
            drawn = jp.sample(logits, params, len(prompt) + np.arange(24), samples=sample)
            assert drawn.tolist()[:count] == output.token_ids
            self.done["replies checked"] += 1

    def verify_future(self, future, prompt, params, gains):
        concurrent.futures.wait([future])
        if future.cancelled():
            self.done["futures cancelled"] += 1
        elif isinstance(future.exception(), jp.OutOfPages):
            self.done["out of pages"] += 1
        else:
            outputs = future.result().outputs
            for sample, output in enumerate(outputs):
                parts = [gain.outputs[sample] for gain in gains]
                assert [token for x in parts for token in x.token_ids] == output.token_ids
                assert "".join(x.text for x in parts) == output.text
            self.verify(prompt, params, outputs)
            self.done["futures finished"] += 1

    def verify_contexts(self):
        for context, tokens in self.contexts:
            assert context.token_ids == tokens

    def generate(self):
        pairs = [(x, x) for x in (self.prompt() for _ in range(self.rng.randint(1, 3)))]
        pairs += self.contexts[: self.rng.randint(0, 1)]
        params = [self.params(self.rng.choice([1, 1, 3])) for _ in pairs]
        results = self.llm.generate([prompt for prompt, _ in pairs], params)
        for (_, tokens), each, result in zip(pairs, params, results, strict=True):
            self.verify(tokens, each, result.outputs)

    def crowd(self):
        """Short prompts with short replies, so that many of them start and fork in a full pool.

        Each is then run alone, which is quick, and the oracle settles any difference.
        """
        prompts = [self.as_prompt(self.tokens(48)) for _ in range(self.rng.randint(2, 6))]
        params = [self.params(self.rng.randint(1, 3), most=6) for _ in prompts]
        results = self.llm.generate(prompts, params)
        for prompt, each, result in zip(prompts, params, results, strict=True):
            [alone] = self.llm.generate(prompt, each)
            tokens = [[x.token_ids for x in run.outputs] for run in (result, alone)]
            for run in [result, alone] if tokens[0] != tokens[1] else ():
                self.verify(prompt, each, run.outputs, always=True)
            self.done["crowded replies checked"] += each.n

    def context(self):
        self.contexts.append((self.llm.context(tokens := self.prompt()), tokens))

    def fork(self):
        context, tokens = self.pick()
        self.contexts.append((context.fork(), tokens.copy()))

    def extend(self):
        (context, tokens), more = self.pick(), self.tokens(40)
        logits = context.extend(more)
        tokens.extend(more)
        if self.rng.random() < self.checked:
            assert_logits(logits, self.fresh(tokens)[-1])

    def rewind(self):
        context, tokens = self.pick()
        lengths = [len(tokens) - back for back in (1, 5, 60)] + [at for at, _ in tokens.edits]
        self.rewind_to(context, tokens, max(self.rng.choice(lengths), 1))

    def rewind_to(self, context, tokens, length):
        context.rewind(length)
        del tokens[length:]
        tokens.edits = [edit for edit in tokens.edits if edit[0] <= length]

    def compress(self):
        (context, tokens), budget = self.pick(), self.rng.choice([8, 20, 50, 0.25])
        score = self.rng.choice([KeyDiff(), Streaming(), SnapKV(8, 1), H2O(4)])
        options = self.rng.choice([{}, {"rerotate": True}, {"head_share": 0.5}, COMPETING])
        best, recent = jp.TopTokens(budget, score, **options), jp.Threshold(-20.5, Streaming())
        context.compress(policy := self.rng.choice([best, best, recent, jp.Chain(best, recent)]))
        tokens.edits.append((len(tokens), policy))

    def keep(self):
        context, tokens = self.pick()
        mask = uneven_mask(self.model.kv_spec, len(tokens), self.rng.getrandbits(16))
        context.keep(mask & context.kept)
        tokens.edits.append((len(tokens), mask))

    def scores(self):
        """A probe takes pages from the others for a moment, and must leave no trace."""
        context, _ = self.pick()
        probe = self.tokens(4 if self.at_intervals else 40)  # There a row has one page to spare.
        scores = context.scores(lambda x: x.total_attention, probe=probe)
        layers = self.model.kv_spec.owners("global")
        assert (context.kept[layers] == ~np.isnan(scores[layers])).all()

    def transform(self):
        """At one of a few lengths, since it compiles for each."""
        context, tokens = self.pick()
        self.rewind_to(context, tokens, max(x for x in (1, 21, 53, 85) if x <= len(tokens)))
        context.transform(halve)
        tokens.edits.append((len(tokens), halve))

    def reply(self):
        (context, tokens), params = self.pick(), self.params()
        output = context.generate(params)
        self.verify(tokens, params, [output])
        tokens.extend(output.token_ids)

    def close(self):
        if self.contexts:
            self.contexts.pop(self.rng.randrange(len(self.contexts)))[0].close()

    def stream(self):
        """Starts one and leaves it paused, after finishing or dropping the one before."""
        if self.streams:
            stream, text, prompt, params = self.streams.pop()
            if self.rng.random() < 0.5:
                assert (
                    text + "".join(stream) == self.llm.generate(prompt, params)[0].outputs[0].text
                )
        stream = self.llm.stream(prompt := self.prompt(), params := self.params())
        self.streams.append((stream, next(stream, ""), prompt, params))

    def submit(self):
        """Leaves it running beside whatever comes next, even an edit of its own prompt."""
        while len(self.futures) >= 3:
            self.verify_future(*self.futures.pop(0))
        prompt, tokens = self.rng.choice([(x := self.prompt(), x), *self.contexts[:1]])
        return self.start_future(prompt, tokens, self.params(self.rng.choice([1, 3, 6])))

    def start_future(self, prompt, tokens, params):
        salt = self.rng.choice([None, None, "a"])
        future = self.llm.submit(prompt, params, on_update=(gains := []).append, cache_salt=salt)
        self.futures.append((future, tokens.copy(), params, gains))
        return future

    def cancel(self):
        """Cancels a new request at once, or after a few of its steps."""
        future, steps = self.submit(), self.rng.choice([0, 1, 3, 8])
        if steps:
            tokens = self.as_prompt(self.tokens(4))
            params = jp.SamplingParams(max_tokens=steps, seed=0)
            self.start_future(tokens, tokens, params).add_done_callback(lambda _: future.cancel())
        else:
            future.cancel()

    def threads(self):
        """Each edits its own fork and continues another's, while this one closes or sleeps."""
        context, tokens = self.pick()
        shared = context.fork()
        plans = [(self.tokens(20), self.params(), self.params()) for _ in range(3)]
        under_way = threading.Event()

        def work(more, first, second):
            with context.fork() as own:
                logits = own.extend(more)
                under_way.set()
                reply = own.generate(first)
                assert own.token_ids == tokens + more + reply.token_ids
            try:
                return logits, reply, self.llm.generate(shared, second)[0].outputs
            except ValueError as error:
                assert "this context is closed" in str(error)
                return logits, reply, []

        with concurrent.futures.ThreadPoolExecutor(len(plans)) as pool:
            futures = [pool.submit(work, *plan) for plan in plans]
            futures[0].add_done_callback(lambda _: under_way.set())
            under_way.wait()
            self.rng.choice(
                [self.sleep if self.may_sleep else self.llm.clear_cache, self.generate]
            )()
            if self.rng.random() < 0.5:
                concurrent.futures.wait(futures, return_when="FIRST_COMPLETED")
                shared.close()
        failures = [x.exception() for x in futures if x.exception()]
        for error in sorted(failures, key=lambda x: isinstance(x, jp.OutOfPages)):
            raise error
        for (more, first, second), future in zip(plans, futures, strict=True):
            logits, reply, outputs = future.result()
            if self.rng.random() < self.checked:
                assert_logits(logits, self.fresh(tokens + more)[-1])
            self.verify(tokens + more, first, [reply])
            self.verify(tokens, second, outputs)

    def sleep(self):
        self.llm.sleep()
        if self.rng.random() < 0.5:
            self.llm.wake()

    def interrupt(self):
        def act(calls, *_):
            # From another thread, it could land anywhere in this file.
            if calls == count and threading.current_thread() is threading.main_thread():
                signal.raise_signal(signal.SIGINT)

        name, count = self.rng.choice(["forward", "decode"]), self.rng.randint(1, 4)
        spy = Spy(name, act)
        with mock.patch.object(programs, name, spy), contextlib.suppress(KeyboardInterrupt):
            self.rng.choice(
                [self.generate, self.extend, self.reply] if self.contexts else [self.generate]
            )()
        self.verify_contexts()

    def save(self):
        context, tokens = self.pick()
        if all(change is not halve for _, change in tokens.edits):  # A file cannot replay that.
            context.save(self.folder / "saved")
            self.saved = tokens.copy()

    def restore(self):
        if self.saved:
            self.contexts.append((self.llm.restore(self.folder / "saved"), self.saved.copy()))
            assert_logits(self.contexts[-1][0].logits, self.fresh(self.saved)[-1])


def slowdown(used, new):
    """The CPU time of a used engine over a new one's. They take turns, so noise strikes both."""
    seconds = {used: 0, new: 0}
    for number in range(BLOCK // ROUND):
        for run in (used, new) if number % 2 else (new, used):
            run.checked, run.may_sleep, run.saved, start = 0, False, None, time.process_time()
            run.run_round(f"0 {number}")  # Whose programs have been compiled.
            seconds[run] += time.process_time() - start
    return seconds[used] / seconds[new]


def soak(name, blocks):
    """Returns whether the engine ends as quick as a new one, in the memory of its first block."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        run, memory = Soak(folder, name, checked=0.1), []
        run.llm.warmup()
        for block in range(blocks + 1):  # The first is for compiling.
            faulthandler.dump_traceback_later(600, exit=True)  # A hang ends the run.
            run.run(BLOCK, seed=block)
            memory.append(psutil.Process().memory_info().rss / 2**20)
            print(f"{name}, {(block + 1) * BLOCK:,} requests: {memory[-1]:.0f} MiB", flush=True)
        print(f"{name}: {dict(run.done)} {run.llm.stats()}")
        growth = slowdown(run, Soak(folder, name, checked=0)), memory[-1] / memory[1]
        faulthandler.cancel_dump_traceback_later()
    print(
        f"{name}: no wrong token and every page free; "
        f"time {growth[0]:.2f}x, memory {growth[1]:.2f}x",
        flush=True,
    )
    return max(growth) <= 1.1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2_000, help="for each setup, after a block")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    arguments = parser.parse_args()
    # A process for each, so that one setup's memory is not counted as the next one's.
    with concurrent.futures.ProcessPoolExecutor(
        2, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        blocks = itertools.repeat(arguments.requests // BLOCK)
        if not all(list(pool.map(soak, arguments.setups, blocks))):
            raise SystemExit("time or memory grew by more than 10%")


if __name__ == "__main__":
    main()
