"""Caches documents apart and joins their caches, beside one prefill of them all.

A joined document has not seen those before it, and each brings an attention sink of its own.
"""

import argparse
import time

import jax
import numpy as np

import jaxpaged as jp
from experiments.recipes import self_study as study


def without_opening(past: jp.Past, tokens: int) -> jp.Past:
    """Empties the slots of an uncompressed past's first positions, which then take no page."""

    def hide(bias: jax.Array, positions: jax.Array) -> np.ndarray:
        return np.where(np.asarray(positions)[:, None] < tokens, -np.inf, bias)

    return past.replace(bias=jax.tree.map(hide, past.bias, past.positions))


def join(pasts: list[jp.Past], opening: int) -> jp.Past:
    """Joins pasts that all begin with the same ``opening`` tokens, and keeps those only once."""
    return jp.Past.concat([pasts[0], *(without_opening(x, opening) for x in pasts[1:])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--topics", nargs="+", default=["exceptions", "import", "with"])
    parser.add_argument("--length", type=int, default=256, help="tokens in each document")
    args = parser.parse_args()

    llm = jp.LLM(args.model, chunk_size=64, prefix_cache=False)
    opening = llm.encode("\n\n")
    documents = [opening + study.read_topic(llm, x, args.length)[0] for x in args.topics]
    pasts = [llm.context(tokens).past() for tokens in documents]
    quotes = [tokens[len(tokens) // 2 :][:48] for tokens in documents]
    ways = {
        "one prefill": lambda: llm.context([x for tokens in documents for x in tokens]).past(),
        "joined": lambda: jp.Past.concat(pasts),
        "joined with one opening": lambda: join(pasts, len(opening)),
        "the last alone": lambda: pasts[-1],
    }
    want = None
    for name, make in ways.items():
        make()  # To compile.
        start, past = time.perf_counter(), jax.block_until_ready(make())
        seconds = time.perf_counter() - start
        got = jax.nn.log_softmax(np.stack([study.served(llm, past, x) for x in quotes]))
        want = got if want is None else want
        loss = -np.take_along_axis(got[:, :-1], np.array(quotes)[:, 1:, None], axis=2).mean()
        divergence = study.divergence(want, got)
        print(f"{name:>23}: {seconds:5.2f} s; on quotes, loss {loss:.2f} and KL {divergence:.2f}")


if __name__ == "__main__":
    main()
