"""Where a CPU step's time goes, and how it follows the pool, the context and shared prefixes."""

import argparse
import dataclasses
import functools
import statistics
import time
from unittest import mock

import jax
import numpy as np

import jaxpaged as jp
from experiments.timing import MODEL, compare, report, timed
from jaxpaged.models.weights.linear import matmul_backend
from pallas_kernels.composed import cascade

GREEDY = jp.SamplingParams(temperature=0, max_tokens=17, ignore_eos=True)
SAMPLED = jp.SamplingParams(temperature=0.8, top_k=40, top_p=0.95, max_tokens=33, ignore_eos=True)


def contexts(llm: jp.LLM, count: int, length: int) -> list[jp.Context]:
    prompts = np.random.default_rng(0).integers(10, 1000, (count, length))
    return [llm.context(prompt) for prompt in prompts]


def decoding(llm: jp.LLM, prompts: list[jp.Context], params: jp.SamplingParams = GREEDY):
    return timed(lambda: llm.generate(prompts, params))


def sizes() -> None:
    timers = {}
    for scale in (1, 10):
        options = {"num_pages": 256 * scale, "max_len": 800 * scale, "max_seqs": 8 * scale}
        llm = jp.LLM(MODEL, prefix_cache=False, **options)
        timers[f"x{scale}"] = decoding(llm, contexts(llm, 8, 128))
    seconds = compare(5, **timers)
    report("a step with 10 times the pool, max_len and max_seqs", seconds["x10"], seconds["x1"])


def lengths() -> None:
    """A model of one layer, so that attention is most of its step."""
    config = {
        "model_type": "mistral",
        "vocab_size": 1024,
        "hidden_size": 256,
        "num_hidden_layers": 1,
    }
    config |= {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
    for group, window in (("sliding", 1024), ("global", None)):
        model = jp.init_model(config | {"sliding_window": window, "max_position_embeddings": 32768})
        llm = jp.LLM(model, num_pages=6000, prefix_cache=False)
        short, long = contexts(llm, 1, 2048), contexts(llm, 1, 20480)
        params = jp.SamplingParams(temperature=0, max_tokens=129)
        seconds = compare(5, short=decoding(llm, short, params), long=decoding(llm, long, params))
        pages = f"{long[0].pages[group]} pages over {short[0].pages[group]}"
        report(
            f"{group} decode, 20,480 tokens over 2,048 ({pages})", seconds["long"], seconds["short"]
        )


def host() -> None:
    llm = jp.LLM(MODEL, max_seqs=32, prefix_cache=False)
    llm.warmup()
    compiles, prompts = llm.stats().compiles, contexts(llm, 32, 128)
    busy = time.thread_time()  # XLA computes on threads of its own.
    step = decoding(llm, prompts, SAMPLED)() / 32
    busy = (time.thread_time() - busy) / 32
    print("compiled after warmup:", llm.stats().compiles - compiles)

    logits = jax.device_put(np.stack([context.logits for context in prompts]))
    params = dataclasses.replace(SAMPLED, seed=0)
    draws = compare(9, draw=timed(lambda: jp.sample(logits, params, 0).block_until_ready()))
    draw = statistics.median(draws["draw"])
    print(f"of a step of 32 sequences: the host {busy / step:.1%}, sampling {draw / step:.1%}")


def forks() -> None:
    """The same step, compiled with and without reading shared pages once."""
    model, slots = jp.load_model(MODEL), np.arange(32)
    kv = jp.PagedKV.create(model.kv_spec, num_pages=320, max_seqs=32, max_len=4224)
    step = jax.jit(jp.step, donate_argnums=1)
    for chunk in np.random.default_rng(0).integers(10, 1000, (8, 512)):
        _, kv, _ = step(model, kv, jp.Batch.pack({0: chunk}))
    kv, batch = kv.fork(0, slots)[0], jp.Batch.decode(slots, slots + 10)

    def run(program) -> None:
        nonlocal kv
        _, kv, status = program(model, kv, batch)
        assert not status.any()

    timers = {}
    for name, least in (("cascade", cascade.MIN_SHARED_PAGES), ("apart", 2**30)):
        jax.clear_caches()
        with mock.patch.object(cascade, "MIN_SHARED_PAGES", least):
            timers[name] = timed(functools.partial(run, step.lower(model, kv, batch).compile()))
    seconds = compare(5, **timers)
    report("32 forks of 4,096 tokens: apart over cascade", seconds["apart"], seconds["cascade"])


class NoCache:
    def attend(self, layer: int, q: jax.Array, k: jax.Array, v: jax.Array, **_: object):
        """Uses all three projections, so that none is compiled away."""
        return q + (k + v)[:, :1], self


def floor() -> None:
    """The model with no attention, cache, sampling or engine, which is its matmuls."""
    model, llm = jp.load_model(MODEL, weights="stored"), jp.LLM(MODEL, prefix_cache=False)
    leaves, tree = jax.tree.flatten(model)

    @jax.jit
    def dense(leaves: list[jax.Array], tokens: jax.Array) -> jax.Array:
        model = jax.tree.unflatten(tree, leaves)

        def step(_: jax.Array, tokens: jax.Array) -> jax.Array:
            with matmul_backend(llm.backend):
                logits = model.logits(model(tokens, NoCache())[0])
            return tokens + (logits[:, 0] > 0)  # So that no step can be left out.

        return jax.lax.fori_loop(0, GREEDY.max_tokens - 1, step, tokens)

    def steps(tokens: np.ndarray) -> None:
        dense(leaves, tokens).block_until_ready()

    for count in (1, 8, 32):
        alone = timed(functools.partial(steps, np.arange(count) * 99))
        seconds = compare(5, alone=alone, whole=decoding(llm, contexts(llm, count, 128)))
        report(f"dense layers alone over a step of {count}", seconds["alone"], seconds["whole"])

    @jax.jit
    def body(leaves: list[jax.Array], tokens: jax.Array) -> jax.Array:
        with matmul_backend(llm.backend):
            return jax.tree.unflatten(tree, leaves)(tokens, NoCache())[0]

    prompt, one = np.arange(512) * 9, dataclasses.replace(GREEDY, max_tokens=1)
    alone = timed(lambda: body(leaves, prompt).block_until_ready())
    seconds = compare(9, alone=alone, whole=timed(lambda: llm.generate(prompt, one)))
    report("dense layers alone over a prefill of 512", seconds["alone"], seconds["whole"])
    weights = sum(x.size for x in jax.tree.leaves(model.layers))
    print(f"which is {2 * 512 * weights / statistics.median(seconds['alone']) / 1e9:.0f} GFLOP/s")


PARTS = {part.__name__: part for part in (sizes, lengths, host, forks, floor)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(PARTS))
    only = parser.parse_args().only
    for name in [only] if only else PARTS:
        PARTS[name]()
