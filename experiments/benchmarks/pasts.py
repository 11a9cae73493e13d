"""What a bias, opening a past and a gradient cost, and how well a fitted cache does."""

import argparse
import collections
import functools
import statistics
from typing import Any

import jax
import numpy as np

import jaxpaged as jp
from experiments.recipes import self_study as study
from experiments.recipes.attention_matching import match
from experiments.recipes.cartridge import distil
from experiments.timing import MODEL, compare, report, timed
from jaxpaged import scores

LENGTH = 4096
DECODE = jp.SamplingParams(temperature=0, max_tokens=33, ignore_eos=True)
DOCUMENT, TOPICS = 960, ["specialnames", "formatstrings", "import"]
EVICTING = [
    scores.Streaming(),
    scores.KeyDiff(),
    scores.TOVA(),
    scores.SnapKV(),
    scores.H2O(recent=32),
    scores.Observed(),
    scores.ExpectedAttention(),
    scores.CriticalKV(scores.SnapKV()),
    scores.KVzip(),
]


def tokens(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(10, 49_000, count).tolist()


def bias(arguments: argparse.Namespace) -> None:
    """Each sequence has pages of its own, so that none is read once for all."""
    load = functools.partial(jp.LLM, MODEL, num_pages=9 * LENGTH // 16, prefix_cache=False)
    engines = {"plain": load(), "biased": load()}
    with engines["plain"].context(tokens(LENGTH)) as context:
        past = context.past()
    rng = np.random.default_rng(0)
    biased = past.replace(bias=jax.tree.map(lambda x: rng.normal(size=x.shape), past.bias))
    contexts = {
        name: [engines[name].context([5], past=own) for _ in range(8)]
        for name, own in {"plain": past, "biased": biased}.items()
    }

    def extend(name: str) -> None:
        with contexts[name][0].fork() as fork:
            fork.extend(tokens(512, 1))

    def decode(count: int, name: str) -> None:
        engines[name].generate(contexts[name][:count], DECODE)

    jobs: dict[str, Any] = {f"decode of {n}": functools.partial(decode, n) for n in (1, 8)}
    for label, job in (jobs | {"prefill of 512": extend}).items():
        seconds = compare(
            arguments.rounds, **{x: timed(functools.partial(job, x)) for x in engines}
        )
        report(
            f"{label} at {LENGTH:,}, with a bias over without", seconds["biased"], seconds["plain"]
        )


def opening(arguments: argparse.Namespace) -> None:
    for kv_dtype in ("float32", "int4"):
        llm, prompt = (
            jp.LLM(MODEL, kv_dtype=kv_dtype, num_pages=600, prefix_cache=False),
            tokens(LENGTH),
        )
        with llm.context(prompt) as context:
            past = context.past()
        seconds = compare(
            3,
            prefill=timed(lambda llm=llm, prompt=prompt: llm.context(prompt).logits),
            past=timed(lambda llm=llm, past=past: llm.context([5], past=past).logits),
        )
        shares = [a / b for a, b in zip(seconds["past"], seconds["prefill"], strict=True)]
        share = f"{statistics.median(shares):.1%} ({min(shares):.1%}-{max(shares):.1%})"
        taken = statistics.median(seconds["past"])
        print(f"{kv_dtype}: opening {LENGTH:,} tokens takes {taken:.2f} s, {share} of a prefill")


def memory(_: argparse.Namespace) -> None:
    """Prints XLA's scratch and result for the gradient of 256 tokens in a past's K and V."""
    model, rows = jp.load_model(MODEL), np.array([tokens(256)])

    def loss(trained: Any, model: Any, past: jp.Past) -> jax.Array:
        return jp.logprobs(model, rows, [256], past=past.replace(**trained)).sum()

    for length in (1024, 2048, 4096, 7936):
        past = jax.eval_shape(
            lambda model, x: jp.forward(model, x).past, model, np.ones(length, int)
        )
        trained = {"keys": past.keys, "values": past.values}
        plan = jax.jit(jax.grad(loss)).lower(trained, model, past).compile().memory_analysis()
        size = plan.temp_size_in_bytes + plan.output_size_in_bytes
        print(f"a gradient in {length:,} tokens: {size / 2**20:,.0f} MiB")


def quality(arguments: argparse.Namespace) -> None:
    llm, found = jp.LLM(MODEL, chunk_size=64), collections.defaultdict(list)
    for topic in TOPICS[: arguments.documents]:
        for name, each in _divergences(llm, topic, arguments.steps).items():
            found[name].append(each)
            print(f"{topic}, {name}: {np.round(each, 3)}", flush=True)
    print("The mean KL on the text that follows and on new samples, and the share of the bytes:")
    for name, each in sorted(found.items(), key=lambda x: np.mean(x[1], axis=0)[0]):
        print(f"{name}: {np.mean(each, axis=0).round(4)}")


def _divergences(llm: jp.LLM, topic: str, steps: int) -> dict[str, list[float]]:
    document, following = study.read_topic(llm, topic, DOCUMENT)
    context, keep = llm.context(document), DOCUMENT // 10
    full, rows = context.past(), study.self_study(llm, context, 2 * steps)
    start = study.evicted(context, jp.TopTokens(keep, scores.Streaming()))
    pasts = {
        "matched": match(llm.model, full, rows[:32], keep - 1),  # A token pays for the bias.
        "trained": collections.deque(distil(llm.model, full, start, rows, steps), 1)[0][0],
    }
    for score in EVICTING:
        ranks = context.scores(score)
        for label, share in {"": 1, ", heads and layers competing": 0}.items():
            method = jp.TopTokens(keep, ranks, head_share=share, layer_share=share)
            pasts[f"{score}{label}"] = study.evicted(context, method)

    unseen = [following, *study.self_study(llm, context, 8, seed=1).tolist()]
    wanted, results = [study.served(llm, full, x) for x in unseen], {}
    for name, past in pasts.items():
        got = (study.served(llm, past, x) for x in unseen)
        real, *sampled = map(study.divergence, wanted, got)
        results[name] = [float(real), float(np.mean(sampled)), _numbers(past) / _numbers(full)]
    return results


def _numbers(past: jp.Past) -> int:
    """Counts those of its filled slots, with their bias unless that is 0 throughout."""
    filled = {i: np.asarray(x)[np.isfinite(x)] for i, x in past.bias.items()}
    is_biased = any(x.any() for x in filled.values())
    return sum(len(x) * (2 * past.keys[i].shape[2] + is_biased) for i, x in filled.items())


PARTS = {part.__name__: part for part in (bias, opening, memory, quality)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(PARTS))
    parser.add_argument("--rounds", type=int, default=9, help="for bias")
    parser.add_argument("--documents", type=int, default=len(TOPICS), help="for quality")
    parser.add_argument("--steps", type=int, default=96, help="that train each cache")
    given = parser.parse_args()
    for name in [given.only] if given.only else PARTS:
        PARTS[name](given)
