"""What guesses gain for one reply, beside llama.cpp's, and what they cost where they cannot."""

import argparse
import asyncio
import contextlib
import functools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

import jaxpaged as jp
from experiments.benchmarks.peers import smollm2_gguf
from experiments.benchmarks.server import post, running
from experiments.timing import LARGE_MODEL, MODEL, compare, ratio, report, timed

CODE = '''def mean_and_spread(values):
    """Returns the mean of some numbers, and their standard deviation."""
    if len(values) < 2:
        raise ValueError("give at least two numbers")
    total = sum(values)
    mean = total / len(values)
    squares = [(value - mean) ** 2 for value in values]
    return mean, math.sqrt(sum(squares) / (len(values) - 1))'''
NOTICE = (
    "The library will be closed from Monday to Wednesday while its roof is repaired. Books that "
    "fall due on those days may be returned on Thursday with no fine. The reading room on the "
    "ground floor opens again on Friday at nine, and the children's corner a week later. "
    "Reserved books can be collected from the town hall in the meantime."
)
QUESTIONS = [
    "Explain in a paragraph why the sky is blue.",
    "Write a Python function that returns the n-th Fibonacci number.",
    "What are three tips for sleeping better?",
]
EDITS = [
    f"Rename the variable total to summed, and show the whole function:\n\n{CODE}",
    f"Repeat this notice word for word, but change Thursday to Saturday:\n\n{NOTICE}",
]
STORY = "Tell me a story that nobody has heard before."
COMPLAINT = f"Write an angry letter to the mayor, in your own words, about this:\n\n{NOTICE}"
REPLY_TOKENS = 80
GREEDY = jp.SamplingParams(temperature=0, max_tokens=REPLY_TOKENS)
SAMPLED = functools.partial(jp.SamplingParams, temperature=1, seed=0, ignore_eos=True)
COSTLY = {
    "a letter": (COMPLAINT, SAMPLED(max_tokens=128)),
    "32 sequences": (STORY, SAMPLED(max_tokens=12, n=32)),
}


class Run(NamedTuple):
    """Some requests, one after another."""

    replies: list[list[int]]
    reply_seconds: float  # From each one's first token to its last.
    seconds: float  # With the prompts.

    @property
    def reply_rate(self) -> float:
        return sum(len(reply) - 1 for reply in self.replies) / self.reply_seconds


def engines(model: str, **drafters: Any) -> dict[str, jp.LLM]:
    """Returns an engine with no guesses, and one for each drafter, all on the same weights."""
    shared = jp.load_model(model, weights="stored")
    options = {"weights": "stored", "copy_weights": False, "prefix_cache": False, "num_pages": 96}
    each = {"plain": None} | drafters
    return {x: jp.LLM(shared, speculate=each[x], progress=False, **options) for x in each}


def chat_ids(llm: jp.LLM, texts: list[str]) -> list[list[int]]:
    return [llm.encode([{"role": "user", "content": text}]) for text in texts]


def run_ours(llm: jp.LLM, prompts: list[list[int]]) -> Run:
    replies, reply_seconds, start = [], 0.0, time.perf_counter()
    for prompt in prompts:
        times: list[float] = []
        note = functools.partial(lambda own, _: own.append(time.perf_counter()), times)
        replies.append(llm.submit(prompt, GREEDY, on_update=note).result().outputs[0].token_ids)
        reply_seconds += times[-1] - times[0]
    return Run(replies, reply_seconds, time.perf_counter() - start)


def run_peer(port: int, prompts: list[list[int]]) -> Run:
    """Goes by the server's own clock, which leaves out HTTP."""
    body = {"temperature": 0, "max_tokens": REPLY_TOKENS, "cache_prompt": False}
    body |= {"return_tokens": True, "verbose": True}
    responses = [asyncio.run(post(port, body | {"prompt": prompt}))[0] for prompt in prompts]
    answers = [json.loads(x.partition(b"\r\n\r\n")[2]) for x in responses]
    reply_seconds = sum(x["timings"]["predicted_ms"] for x in answers) / 1000
    seconds = reply_seconds + sum(x["timings"]["prompt_ms"] for x in answers) / 1000
    return Run([x["__verbose"]["tokens"] for x in answers], reply_seconds, seconds)


@contextlib.contextmanager
def peers(server: str, model: Path, guessing: list[Any]) -> Iterator[tuple[int, int]]:
    """The ports of llama.cpp's server without guesses, and with these flags."""
    flags = ["--model", model, "--parallel", 1, "--ctx-size", 1024, "--cache-ram", 0]
    flags += ["--threads", len(os.sched_getaffinity(0))]
    with running(server, *flags) as (plain, _), running(server, *flags, *guessing) as (other, _):
        yield plain, other


def gain(arguments: argparse.Namespace, texts: list[str], drafter: Any, flags: list[Any]) -> None:
    ours = engines(LARGE_MODEL, guessing=drafter)
    prompts = chat_ids(ours["plain"], texts)
    for llm in ours.values():
        llm.warmup()
    with peers(arguments.llama_server, arguments.gguf(LARGE_MODEL), flags) as (plain, guessing):
        contenders: dict[str, Callable[[], Run]] = {
            "ours": lambda: run_ours(ours["plain"], prompts),
            "ours, guessing": lambda: run_ours(ours["guessing"], prompts),
            "llama.cpp": lambda: run_peer(plain, prompts),
            "llama.cpp, guessing": lambda: run_peer(guessing, prompts),
        }
        rounds = [{x: run() for x, run in contenders.items()} for _ in range(arguments.rounds)]
    rates = {name: [each[name].reply_rate for each in rounds] for name in contenders}
    stats, last = ours["guessing"].stats(), rounds[-1]
    print(f"{drafter}: {stats.accepted_tokens / stats.drafted_tokens:.0%} of guesses were right")
    print(f"prompts of {[*map(len, prompts)]} tokens, replies of {[*map(len, last['ours'][0])]}")
    print("tokens a second:", {name: round(statistics.median(x), 1) for name, x in rates.items()})
    for name in ("ours", "llama.cpp"):
        both = name, f"{name}, guessing"
        whole = ratio(*([each[x].seconds for each in rounds] for x in both))
        is_same = all(each[both[0]].replies == each[both[1]].replies for each in rounds)
        reply = ratio(rates[both[1]], rates[both[0]])
        print(f"{name} gains {reply}, or {whole} with the prompts. The same replies: {is_same}")
    report("guessing, ours over llama.cpp's", rates["ours, guessing"], rates["llama.cpp, guessing"])


def draft(arguments: argparse.Namespace) -> None:
    flags = ["--spec-type", "draft-simple", "--spec-draft-model", arguments.gguf(MODEL)]
    gain(arguments, QUESTIONS, jp.Draft(MODEL), flags)


def ngram(arguments: argparse.Namespace) -> None:
    flags = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3]
    gain(arguments, EDITS, jp.NGram(), [*flags, "--spec-ngram-simple-size-m", 8])


def report_costs(what: str, rounds: int, llms: dict[str, jp.LLM], job: Callable[..., Any]) -> None:
    before = {name: llm.stats() for name, llm in llms.items()}
    seconds = compare(rounds, **{x: timed(functools.partial(job, llm)) for x, llm in llms.items()})
    for name in list(llms)[1:]:
        now, then = llms[name].stats(), before[name]
        right = now.accepted_tokens - then.accepted_tokens
        guesses = f"{right} of {now.drafted_tokens - then.drafted_tokens} guesses right"
        report(f"{what}, {name} ({guesses}), time over plain", seconds[name], seconds["plain"])


def costs(arguments: argparse.Namespace) -> None:
    """A draft of random weights is never right. A small model feels the host's work most."""
    config = json.loads(Path(huggingface_hub.hf_hub_download(MODEL, "config.json")).read_text())
    with tempfile.TemporaryDirectory() as folder:
        jp.save_model(jp.init_model(config, dtype="bfloat16"), path := Path(folder) / "random")
        large = engines(LARGE_MODEL, NGram=jp.NGram(), random_draft=jp.Draft(path))
    small = engines(MODEL, NGram=jp.NGram(), wrong_function=lambda _, most: [0] * most)
    for model, llms in {LARGE_MODEL: large, MODEL: small}.items():
        rounds = arguments.rounds * (3 if model == MODEL else 1)
        for what, (text, params) in COSTLY.items():
            [prompt] = chat_ids(llms["plain"], [text])
            job = functools.partial(jp.LLM.generate, prompts=prompt, params=params)
            report_costs(f"{model}, {what}", rounds, llms, job)


PARTS = {part.__name__: part for part in (draft, ngram, costs)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(PARTS))
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # F16 is llama.cpp's faster 16-bit type on a CPU with no bfloat16 instructions.
        given.gguf = functools.cache(functools.partial(smollm2_gguf, Path(scratch), "F16"))
        for name in [given.only] if given.only else PARTS:
            PARTS[name](given)
