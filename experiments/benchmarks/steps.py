"""How long steps take: the gaps in replies while prompts arrive, and steps of a few tokens."""

import argparse
import contextlib
import dataclasses
import functools
import statistics
import threading
import time
from typing import NamedTuple

import numpy as np

import jaxpaged as jp
from experiments.timing import LARGE_MODEL, MODEL, compare, report, timed
from jaxpaged.device import machine

GREEDY = jp.SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
REPLIES, PROMPTS, PROMPT_LENGTH = 8, 4, 512
STEADY_TOKENS = 32  # That each reply has before the prompts arrive.


def unpaced() -> contextlib.AbstractContextManager[None]:
    """An engine made within this lets prompts fill every step, whoever waits."""
    return machine.assume(dataclasses.replace(machine.current(), weight_bound_rows=2**20))


def prompts(count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(length).integers(10, 49_000, (count, length)).tolist()


class Stall(NamedTuple):
    """In seconds."""

    steady_gap: float
    median_gap: float  # While the prompts are computed,
    longest_gap: float  # and of any reply.
    prompts: float  # Until the last has its first token.


def stall(llm: jp.LLM) -> Stall:
    arrivals: list[list[float]] = [[] for _ in range(REPLIES)]
    are_steady = threading.Event()

    def note(times: list[float], _: jp.RequestOutput) -> None:
        times.append(time.perf_counter())
        if min(map(len, arrivals)) >= STEADY_TOKENS:
            are_steady.set()

    endless, one = (dataclasses.replace(GREEDY, max_tokens=count) for count in (512, 1))
    replies = [
        llm.submit(prompt, endless, on_update=functools.partial(note, times))
        for prompt, times in zip(prompts(REPLIES, 128), arrivals, strict=True)
    ]
    while not are_steady.wait(1):
        for reply in filter(lambda x: x.done(), replies):
            reply.result()  # It raises, if that is why they never come.
    start = time.perf_counter()
    for future in [llm.submit(prompt, one) for prompt in prompts(PROMPTS, PROMPT_LENGTH)]:
        future.result()
    end = time.perf_counter()
    assert all(reply.cancel() for reply in replies), "a reply ended before the prompts did"

    steady, during = [], []
    for times in arrivals:
        before = sum(moment < start for moment in times)
        steady += list(np.diff(times[before - STEADY_TOKENS // 2 : before]))
        during += list(np.diff(times[before - 1 :]))
    return Stall(statistics.median(steady), statistics.median(during), max(during), end - start)


def gaps(arguments: argparse.Namespace) -> None:
    load = functools.partial(jp.LLM, num_pages=512, prefix_cache=False, progress=False)
    engines = {"paced": load(arguments.model or MODEL)}
    with unpaced():
        engines["unpaced"] = load(arguments.model or MODEL)
    # The shapes that a round meets depend on timing, so one round would not compile them all.
    for llm in engines.values():
        llm.warmup()
    rounds = [[stall(llm) for llm in engines.values()] for _ in range(arguments.rounds + 1)][1:]
    print(f"{REPLIES} replies, while {PROMPTS} prompts of {PROMPT_LENGTH} tokens arrive")
    waits = {}
    for name, stalls in zip(engines, zip(*rounds, strict=True), strict=True):
        steady, median, longest, waits[name] = zip(*stalls, strict=True)
        print(f"{name}, the steady gap: {1000 * statistics.median(steady):.0f} ms")
        report(f"{name}, the median gap over that", median, steady)
        report(f"{name}, the longest gap over that", longest, steady)
    report("the prompts' wait, paced over not", waits["paced"], waits["unpaced"])


def short(arguments: argparse.Namespace) -> None:
    model = arguments.model or LARGE_MODEL
    options = {"dtype": arguments.dtype, "weights": arguments.weights}
    llm = jp.LLM(model, num_pages=64, prefix_cache=False, progress=False, **options)
    root = llm.context(prompts(1, 128)[0])
    contexts = [llm.context(prompt) for prompt in prompts(5, 64)]

    def extend(count: int, all_logits: bool = False) -> None:
        for tokens in prompts(4, count):
            with root.fork() as fork:
                fork.extend(tokens, all_logits)

    jobs = {f"extending by {n}": functools.partial(extend, n) for n in (1, 2, 5, 16)}
    jobs["extending by 5 with all logits"] = functools.partial(extend, 5, all_logits=True)
    for count in (1, 2, 5):
        jobs[f"decoding {count}"] = functools.partial(llm.generate, contexts[:count], GREEDY)
    seconds = compare(arguments.rounds, **{name: timed(job) for name, job in jobs.items()})
    one = statistics.median(seconds["extending by 1"]) / 4
    print(f"{model}, {llm.settings['dtype']}: extending by 1 takes {1000 * one:.0f} ms")
    for name in jobs:
        single = "extending by 1" if name.startswith("extending") else "decoding 1"
        if name != single:
            report(f"{name}, over {single}", seconds[name], seconds[single])


PARTS = {part.__name__: part for part in (gaps, short)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(PARTS))
    parser.add_argument("--model", help=f"{MODEL} for gaps, and {LARGE_MODEL} for short")
    parser.add_argument("--dtype", help="for short")
    parser.add_argument("--weights", help="for short")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    for name in [given.only] if given.only else PARTS:
        PARTS[name](given)
