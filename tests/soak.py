"""Mixed requests on small pools and a sliding model: `make soak`, and a short form in the tests."""

import argparse
import collections
import contextlib
import faulthandler
import gc
import random
import signal
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import psutil

import jaxpaged as jp
from jaxpaged.engine import programs
from tests.support import assert_logits, assert_no_page_lost, engine, fresh, ids, with_letters

STEMS = [ids(seed, 120) for seed in range(3)]
MIX = {"generate": 40, "context": 8, "fork": 8, "extend": 10, "rewind": 8, "reply": 8, "close": 6}
MIX |= {"stream": 8, "interrupt": 3, "save": 0.5, "restore": 0.5}


class Soak:
    """Beside each context it keeps the tokens that the context should have."""

    def __init__(self, folder, checked):
        self.folder, self.checked = Path(folder), checked
        self.llm = engine(with_letters(self.folder))
        self.contexts, self.streams, self.saved = [], [], None
        self.done = collections.Counter()

    def run(self, requests, seed):
        self.rng = random.Random(seed)
        for kind in self.rng.choices(list(MIX), list(MIX.values()), k=requests):
            if not self.contexts and kind not in ("generate", "stream", "interrupt", "restore"):
                kind = "context"
            try:
                getattr(self, kind)()
                self.done[kind] += 1
            except jp.OutOfPages:
                self.done["out of pages"] += 1
                self.verify_contexts()
                self.close()
            del self.contexts[:-3]  # Left to the garbage collector.
        self.verify_contexts()
        self.contexts, self.streams = [], []
        gc.collect()
        assert_no_page_lost(self.llm)

    def tokens(self, most):
        return ids(self.rng.getrandbits(32), self.rng.randint(1, most))

    def prompt(self):
        return self.rng.choice(STEMS)[: self.rng.choice([0, 20, 48, 70, 120])] + self.tokens(30)

    def params(self, n=1):
        options = {
            "temperature": self.rng.choice([0, 2]),
            "top_k": self.rng.choice([0, 20]),
            "n": n,
        }
        return jp.SamplingParams(
            max_tokens=self.rng.randint(1, 24), seed=self.rng.getrandbits(32), **options
        )

    def pick(self):
        return self.rng.choice(self.contexts)

    def verify(self, prompt, params, outputs):
        """Each token is what a fresh run draws, unless two were within rounding of each other."""
        for sample, output in enumerate(outputs if self.rng.random() < self.checked else ()):
            count = len(output.token_ids)
            logits = np.zeros((24, 256), np.float32)
            logits[:count] = fresh(prompt + output.token_ids)[len(prompt) - 1 : -1]
            chosen = np.arange(count), output.token_ids
            want = np.asarray(jax.nn.log_softmax(logits))[chosen]
            np.testing.assert_allclose(output.logprobs, want, rtol=0, atol=1e-3)
            logits[chosen] += 1e-3
            drawn = jp.sample(logits, params, len(prompt) + np.arange(24), samples=sample)
            assert drawn.tolist()[:count] == output.token_ids
            self.done["replies checked"] += 1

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

    def context(self):
        self.contexts.append((self.llm.context(tokens := self.prompt()), tokens))

    def fork(self):
        context, tokens = self.pick()
        self.contexts.append((context.fork(), list(tokens)))

    def extend(self):
        (context, tokens), more = self.pick(), self.tokens(40)
        logits = context.extend(more)
        tokens += more
        if self.rng.random() < self.checked:
            assert_logits(logits, fresh(tokens)[-1])

    def rewind(self):
        context, tokens = self.pick()
        context.rewind(length := max(len(tokens) - self.rng.choice([1, 5, 60]), 1))
        del tokens[length:]

    def reply(self):
        (context, tokens), params = self.pick(), self.params()
        output = context.generate(params)
        self.verify(tokens, params, [output])
        tokens += output.token_ids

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

    def interrupt(self):
        name, steps = (
            self.rng.choice(["forward", "decode"]),
            iter(range(self.rng.randint(0, 3), -999, -1)),
        )
        program = getattr(programs, name)

        def interrupting(*arguments):
            result = program(*arguments)
            if next(steps) == 0:
                signal.raise_signal(signal.SIGINT)
            return result

        with (
            mock.patch.object(programs, name, interrupting),
            contextlib.suppress(KeyboardInterrupt),
        ):
            self.rng.choice(
                [self.generate, self.extend, self.reply] if self.contexts else [self.generate]
            )()
        self.verify_contexts()

    def save(self):
        context, tokens = self.pick()
        context.save(self.folder / "saved")
        self.saved = list(tokens)

    def restore(self):
        if self.saved:
            self.contexts.append((self.llm.restore(self.folder / "saved"), list(self.saved)))
            assert_logits(self.contexts[-1][0].logits, fresh(self.saved)[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    blocks = parser.parse_args().requests // 1000
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        soak, figures = Soak(folder, checked=0.1), []
        soak.llm.warmup()
        soak.run(400, seed=0)
        soak.done.clear()
        for block in range(1, blocks + 1):
            faulthandler.dump_traceback_later(900, exit=True)  # A hang ends the run.
            start = time.process_time()
            soak.run(1000, seed=1 if block == blocks else block)  # The last repeats the first.
            figures.append(
                (time.process_time() - start, psutil.Process().memory_info().rss / 2**20)
            )
            print(
                f"{block * 1000:,}: {figures[-1][0]:.1f} CPU ms each, {figures[-1][1]:.0f} MiB",
                flush=True,
            )
        print(dict(soak.done), soak.llm.stats())
    growth = np.array(figures[-1]) / figures[0]
    print(f"no wrong token and every page free; time {growth[0]:.2f}x, memory {growth[1]:.2f}x")
    if growth.max() > 1.1:
        raise SystemExit("time or memory grew by more than 10%")


if __name__ == "__main__":
    main()
