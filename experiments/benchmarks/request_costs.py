"""What threads, sampling settings, edits of contexts and sleep cost."""

import argparse
import dataclasses
import functools
import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np

import jaxpaged as jp
from experiments.timing import MODEL, compare, report, timed
from jaxpaged.engine.runner import programs

PLAIN = jp.SamplingParams(temperature=0.8, top_k=40, seed=0, max_tokens=33, ignore_eos=True)
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 20}  # Too long for a reply to finish.


def prompts(count: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(10, 49_000, (count, 128)).tolist()


def threads(llm: jp.LLM) -> None:
    eight, generate = prompts(8), functools.partial(llm.generate, params=PLAIN)
    with ThreadPoolExecutor(8) as pool:
        seconds = compare(
            7,
            call=timed(lambda: generate(eight)),
            threads=timed(lambda: list(pool.map(generate, eight))),
            futures=timed(lambda: [x.result() for x in [llm.submit(x, PLAIN) for x in eight]]),
        )
    for name in ("threads", "futures"):
        report(f"8 {name} over one call with 8 prompts", seconds[name], seconds["call"])


def settings(llm: jp.LLM) -> None:
    contexts = [llm.context(prompt) for prompt in prompts(32)]
    each = {
        "plain": PLAIN,
        "penalties and logprobs=20": dataclasses.replace(PLAIN, logprobs=20, **PENALTIES),
        "a JSON schema": dataclasses.replace(PLAIN, json_schema=PEOPLE),
    }

    def decode(params: jp.SamplingParams) -> None:
        results = llm.generate(contexts, params)
        assert all(len(x.outputs[0].token_ids) == params.max_tokens for x in results)

    seconds = compare(9, **{name: timed(functools.partial(decode, x)) for name, x in each.items()})
    for name in list(each)[1:]:
        report(f"steps of 32 sequences with {name}, over none", seconds[name], seconds["plain"])


def edits(llm: jp.LLM) -> None:
    root, forks = llm.context(prompts(1)[0]), list[jp.Context]()
    work = {
        "forking": lambda: forks.extend(root.fork() for _ in range(64)),
        "rewinding": lambda: [fork.rewind(50) for fork in forks],
        "closing": lambda: [fork.close() for fork in forks],
    }
    for name, edit in work.items():
        llm.stats()  # It needs exact counts, so it applies what is queued.
        with mock.patch.object(programs, "share", wraps=programs.share) as share:
            edit()
            llm.stats()
        print(f"calls to the device for {name} 64 contexts: {share.call_count}")


def sleep(llm: jp.LLM) -> None:
    def beyond_weights() -> int:
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays()) - llm.stats().weight_bytes

    with llm.context(prompts(1)[0]):
        awake = beyond_weights()
        llm.sleep()
        print(f"beside its weights, it holds {awake:,} bytes awake and {beyond_weights():,} asleep")


PARTS = {part.__name__: part for part in (threads, settings, edits, sleep)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(PARTS))
    only = parser.parse_args().only
    engine = jp.LLM(MODEL, kv_memory="384MiB", prefix_cache=False, progress=False)
    for name in [only] if only else PARTS:
        PARTS[name](engine)
