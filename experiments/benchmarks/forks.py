"""What forking saves over the reset loop, and how forks and look-ups scale with the cache."""

import dataclasses
import functools

import jax
import numpy as np

import jaxpaged as jp
from experiments.timing import MODEL, compare, report, timed

PARAMS = jp.SamplingParams(n=8, temperature=0.8, top_k=40, seed=0, max_tokens=32, ignore_eos=True)
TINY = {"model_type": "llama", "vocab_size": 2048, "hidden_size": 64, "intermediate_size": 64}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 1024}


def against_the_reset_loop() -> None:
    llm = jp.LLM(MODEL, prefix_cache=False)
    prompt = np.random.default_rng(0).integers(10, 49_000, 512).tolist()
    each = [dataclasses.replace(PARAMS, n=1, first_sample=index) for index in range(PARAMS.n)]
    seconds = compare(
        forks=timed(lambda: llm.generate(prompt, PARAMS)),
        reset=timed(lambda: [llm.generate(prompt, params) for params in each]),
    )
    report("8 samples: the reset loop over forks", seconds["reset"], seconds["forks"])
    with llm.context(prompt[:500]) as root:
        free = llm.stats().free_pages["global"]
        forks = [root.fork() for _ in range(8)]
        llm.extend(forks, [[5]] * 8)
        print(
            "pages that 8 forks add:",
            free - llm.stats().free_pages["global"],
        )


def against_the_size_of_the_cache() -> None:
    """On a one-layer model, so that the bookkeeping is all there is to time."""
    model = jp.init_model(TINY)
    small, large = (jp.LLM(model, num_pages=pages, max_len=1024) for pages in (4_000, 400_000))
    prefix, one = list(range(512)), jp.SamplingParams(max_tokens=1)

    def fork(root: jp.Context) -> None:
        for _ in range(200):
            root.fork().close()

    roots = {"small": small.context(prefix), "large": large.context(prefix)}
    seconds = compare(**{name: timed(functools.partial(fork, x)) for name, x in roots.items()})
    report("a fork in a pool 100 times as large", seconds["large"], seconds["small"])

    small.generate([prefix + [token] * 20 for token in range(10)], one)
    large.generate([prefix + [token] * 20 for token in range(1000)], one)
    seconds = compare(
        small=timed(lambda: [small.generate(prefix + [3] * 20, one) for _ in range(50)]),
        large=timed(lambda: [large.generate(prefix + [3] * 20, one) for _ in range(50)]),
    )
    report("a prefix hit among 1,000 cached prompts, over 10", seconds["large"], seconds["small"])


if __name__ == "__main__":
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    against_the_reset_loop()
    against_the_size_of_the_cache()
