"""Forks against the reset loop, and prefix reuse against the depth of divergence."""

import dataclasses
import functools
import statistics
import sys

import jaxpaged as jp
from experiments.ablations.cli import main
from experiments.ablations.harness import Ablation, Results
from experiments.ablations.measures import greedy, stops
from experiments.ablations.plots import Panel
from experiments.ablations.subject import Subject
from experiments.timing import MODEL, compare, timed

RETENTIONS = {"release": jp.KeepWindow(), "keep_all": jp.KeepAll()}


def afresh(llm: jp.LLM, prompt: list[int], params: jp.SamplingParams) -> jp.RequestOutput:
    """Only an open context can lend this request a prefix."""
    llm.clear_cache()
    return llm.generate(prompt, params)[0]


def forks_and_resets(llm: jp.LLM, prompt: list[int], samples: int, seed: int) -> Results:
    """The same samples, from one prefill or from one each."""
    params = jp.SamplingParams(n=samples, max_tokens=32, ignore_eos=True, seed=seed)
    each = [dataclasses.replace(params, n=1, first_sample=index) for index in range(samples)]
    seconds = compare(
        forks_s=timed(lambda: afresh(llm, prompt, params)),
        reset_s=timed(lambda: [afresh(llm, prompt, one) for one in each]),
    )
    return {name: statistics.median(taken) for name, taken in seconds.items()}


def prefix_reuse(llm: jp.LLM, prompt: list[int], vocab: int) -> Results:
    """Prompts that follow an open context for `depth` tokens, and then differ at every one."""
    depths = [0, *stops(len(prompt))[:-1]]
    others = [prompt[:depth] + [(x + 1) % vocab for x in prompt[depth:]] for depth in depths]
    requests = [functools.partial(afresh, llm, other, greedy(1)) for other in others]
    with llm.context(prompt):
        cached = [request().num_cached_tokens for request in requests]
        seconds = compare(**{str(index): timed(x) for index, x in enumerate(requests)})
    waits = [1000 * statistics.median(taken) for taken in seconds.values()]
    return {"depth": depths, "cached_tokens": cached, "first_token_ms": waits}


def measure(subject: Subject, length: int, samples: int, retention: str) -> Results:
    if retention not in RETENTIONS:
        raise ValueError(f"retention is {retention!r}: use one of {list(RETENTIONS)}")
    prompt = subject.tokens(length)
    seqs = max(samples, 8)  # So runs of up to 8 samples share their compiled steps.
    llm = subject.llm(length, seqs=seqs, retention=RETENTIONS[retention], prefix_cache=True)
    forks = forks_and_resets(llm, prompt, samples, subject.seed)
    return forks | prefix_reuse(llm, prompt, subject.model.kv_spec.vocab_size)


ABLATION = Ablation(
    name="reuse",
    measure=measure,
    grid={"length": [512], "samples": [2, 4, 8], "retention": ["keep_all"]},
    small={"length": [640], "samples": [2, 8], "retention": ["keep_all"]},
    panels=[
        Panel("seconds for all samples", "samples", ["forks_s", "reset_s"]),
        Panel("prompt tokens reused", "depth", ["cached_tokens"]),
        Panel("ms to the first token", "depth", ["first_token_ms"]),
    ],
    model=MODEL,
)

if __name__ == "__main__":
    sys.exit(main(ABLATION))
