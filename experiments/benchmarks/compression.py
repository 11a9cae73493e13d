"""What compression costs and saves: beside kvpress, in decode, in a pool, and beside a prefill."""

import argparse
import functools
import json
import statistics
import subprocess
import time
from pydoc_data.topics import topics

import jax
import numpy as np

import jaxpaged as jp
from experiments.methods import METHODS
from experiments.timing import MODEL, compare, ratio, report, timed

NINE = [name for name in METHODS if name != "H2O"]  # kvpress has no H2O.
QUESTION = "\nIn short, the methods that this passage describes are used to"
LAYERS, PAGE = 30, 16
# One period of a small Gemma's layers, with random weights.
SLIDING = {"model_type": "gemma4_unified_text", "vocab_size": 49152, "sliding_window": 512}
SLIDING |= {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
SLIDING |= {"hidden_size": 512, "intermediate_size": 1536, "head_dim": 128, "global_head_dim": 128}
SLIDING |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TINY = {"model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 64}
TINY |= {"num_hidden_layers": 4, "num_attention_heads": 2, "max_position_embeddings": 8192}


def greedy(max_tokens: int) -> jp.SamplingParams:
    return jp.SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


def llm_for(model: object, length: int) -> jp.LLM:
    pages = 3 * length // PAGE + 64
    return jp.LLM(model, num_pages=pages, max_len=length + 64, max_seqs=1, prefix_cache=False)


def nine_methods(
    llm: jp.LLM, document: list[int], question: list[int], budget: int
) -> tuple[dict[str, float], dict[str, list[int]]]:
    """The seconds of the prefill and of each method, and the likeliest tokens after each."""
    stamps, tokens = [time.perf_counter()], {}
    with llm.context(document) as full:
        stamps.append(time.perf_counter())
        for name in NINE:
            with full.fork() as small:
                small.compress(METHODS[name](budget, LAYERS))
                tokens[name] = small.extend(question, all_logits=True).argmax(axis=1).tolist()
            stamps.append(time.perf_counter())
    return dict(zip(["prefill", *NINE], np.diff(stamps), strict=True)), tokens


def beside_kvpress(llm: jp.LLM, document: list[int], budget: int, python: str) -> None:
    question = llm.tokenizer.encode_continuation(QUESTION)
    nine_methods(llm, document, question, budget)  # To compile.
    ours, tokens = nine_methods(llm, document, question, budget)
    job = {"document": document, "question": question, "budget": budget, "methods": NINE}
    command = [python, "-m", "experiments.benchmarks.kvpress_peer"]
    output = subprocess.check_output(command, input=json.dumps(job), text=True)
    peer = json.loads(output.splitlines()[-1])
    print(f"{peer['about']}\n\n| Method | Our seconds | kvpress's | Same top-1 |\n{'|---' * 4}|")
    print(f"| the one prefill | {ours['prefill']:.2f} | | |")
    for name, theirs in peer["seconds"].items():
        same = np.equal(tokens[name], peer["tokens"][name]).sum()
        print(f"| {name} | {ours[name]:.2f} | {theirs:.2f} | {same} of {len(question)} |")
    own, other = sum(ours.values()), sum(peer["seconds"].values())
    print(f"| all | {own:.2f} | {other:.2f} | |\n")
    print(f"nine methods, over kvpress (target 0.33): {own / other:.2f}x", flush=True)


def beside_the_prefill(name: str, llm: jp.LLM, document: list[int], budget: int) -> jp.Context:
    """Each round has a new context, so that SnapKV finds no queries from the round before."""
    latest: list[jp.Context] = []

    def prefill() -> None:
        latest.clear()
        latest.append(llm.context(document))

    def compress(method: str) -> None:
        with latest[0].fork() as small:
            small.compress(METHODS[method](budget, LAYERS))
            jax.block_until_ready(jax.live_arrays())  # The call returns before the copies end.

    jobs = {x: timed(functools.partial(compress, x)) for x in ("KeyDiff", "SnapKV")}
    seconds = compare(rounds=2, prefill=timed(prefill), **jobs)
    for method in jobs:
        shares = [a / b for a, b in zip(seconds[method], seconds["prefill"], strict=True)]
        print(
            f"{name}: {method} over a prefill of {statistics.median(seconds['prefill']):.2f} s "
            f"(target 10%): {statistics.median(shares):.1%} ({min(shares):.1%}-{max(shares):.1%})"
        )
    return latest[0]


def new_programs(name: str, llm: jp.LLM, full: jp.Context, budget: int) -> None:
    """After `beside_the_prefill`. Lengths share programs up to a power of two of pages."""
    changes = {"budget": (full, budget + 48)}
    changes["length"] = llm.context(full.token_ids[: len(full) * 5 // 8 + 3]), budget
    for change, (context, count) in changes.items():
        before = llm.stats().compiles
        for method in ("KeyDiff", "SnapKV"):
            with context.fork() as small:
                small.compress(METHODS[method](count, LAYERS))
        compiled = llm.stats().compiles - before
        print(f"{name}: programs for a new {change}, {len(context)} to {count}: {compiled}")


def decode(llm: jp.LLM, full: jp.Context, budget: int) -> None:
    with full.fork() as small, llm.context(full.token_ids[:budget]) as short:
        small.compress(METHODS["SnapKV"](budget, LAYERS))
        contexts = {"small": small, "short": short, "full": full}
        steps = {
            k: timed(functools.partial(llm.generate, x, greedy(17))) for k, x in contexts.items()
        }
        seconds = compare(rounds=5, **steps)
    label = f"a decode step after compressing, over one at {budget} tokens (target 1.15)"
    report(label, seconds["small"], seconds["short"])
    print(f"with no compression: {ratio(seconds['full'], seconds['short'])}")


def most_at_once(length: int, retention: jp.TopTokens | None, reply: int = 128) -> int:
    """The most requests that run together past their prompts, in a pool that holds two whole.

    Pages are counted alike on any model, so it is a tiny one.
    """
    pages = 2 * -(-(length + reply) // PAGE)
    llm = jp.LLM(jp.init_model(TINY), num_pages=pages, retention=retention)
    prompts = np.random.default_rng(0).integers(256, size=(16, length)).tolist()
    futures, most = [llm.submit(prompt, greedy(reply)) for prompt in prompts], 0
    while not futures[0].done():
        stats = llm.stats()  # Which waits for the end of a step.
        if not stats.preemptions:
            most = max(most, min(stats.running, stats.prefill_tokens // length))
    llm.close()
    return most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="a Python that has kvpress, to run beside it")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--budget", type=int, default=256)
    args = parser.parse_args()

    llm, budget = llm_for(MODEL, args.tokens), args.budget
    document = llm.encode(" ".join(topics["specialnames"].split()))[: args.tokens]
    print(f"jax {jax.__version__}, {llm.backend}: {len(document)} tokens to {budget}", flush=True)
    if args.peer_python:
        beside_kvpress(llm, document, budget, args.peer_python)
    full = beside_the_prefill("SmolLM2", llm, document, budget)
    new_programs("SmolLM2", llm, full, budget)
    decode(llm, full, budget)

    llm = llm_for(jp.init_model(SLIDING), args.tokens)
    new_programs("sliding", llm, beside_the_prefill("sliding", llm, document, budget), budget)
    whole, small = (most_at_once(args.tokens, x) for x in (None, METHODS["SnapKV"](budget, LAYERS)))
    print(f"requests at once in one pool (target 12): {whole} whole, {small} compressed")


if __name__ == "__main__":
    main()
