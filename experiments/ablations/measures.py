"""What several ablations measure."""

import functools
import statistics
from collections.abc import Sequence

import jaxpaged as jp
from experiments.ablations.subject import CHUNK
from experiments.timing import compare, timed


def greedy(max_tokens: int) -> jp.SamplingParams:
    return jp.SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


def stops(length: int, count: int = 10) -> list[int]:
    """Up to `count` evenly spread lengths, in whole chunks but for the last."""
    inner = {length * index // count // CHUNK * CHUNK for index in range(count)}
    return sorted((inner | {length}) - {0})


def grow(llm: jp.LLM, tokens: list[int]) -> list[jp.Context]:
    """The text as it was at each of its `stops`, so that all can be timed side by side."""
    first, *others = stops(len(tokens))
    contexts = [llm.context(tokens[:first])]
    for stop in others:
        context = contexts[-1].fork()
        context.extend(tokens[len(context) : stop])
        contexts.append(context)
    return contexts


def step_rounds(
    contexts: Sequence[tuple[jp.LLM, jp.Context]], steps: int, rounds: int
) -> list[list[float]]:
    """For each context, the milliseconds of a decode step in each interleaved round."""
    params = greedy(steps + 1)  # The first token needs no step.
    timers = {
        str(index): timed(functools.partial(llm.generate, context, params))
        for index, (llm, context) in enumerate(contexts)
    }
    return [[1000 * x / steps for x in taken] for taken in compare(rounds, **timers).values()]


def step_ms(contexts: Sequence[tuple[jp.LLM, jp.Context]]) -> list[float]:
    return [statistics.median(taken) for taken in step_rounds(contexts, steps=16, rounds=3)]
