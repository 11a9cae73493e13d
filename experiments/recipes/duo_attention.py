"""DuoAttention (Xiao et al., 2024): retrieval heads keep everything, and the others a few tokens.

The paper trains a gate for each head. Here a head counts as retrieving if it looks far back while
the model repeats random tokens, which takes one probe.
"""

import argparse
from pydoc_data.topics import topics
from typing import Annotated

import numpy as np

import jaxpaged as jp

SINKS = 4
Heads = Annotated[np.ndarray, "layers kv_heads"]


def far_attention(llm: jp.LLM, tokens: list[int], recent: int) -> Heads:
    """The attention that each head gives to what streaming would drop, as the tokens repeat."""
    with llm.context(tokens) as context:
        totals = context.scores(lambda x: x.total_attention, probe=tokens[SINKS:-recent])
    return totals[..., SINKS:-recent].sum(axis=2)  # NaN for a head that cannot be compressed.


def duo_attention(llm: jp.LLM, need: Heads, share: float, recent: int) -> jp.TopTokens:
    """Lets that share of the heads keep everything: those with the most ``need``."""
    retrieves = need > np.nanquantile(need, 1 - share)
    budgets = [
        [None if keeps_all else SINKS + recent for keeps_all in own[: layer.kv_heads]]
        for own, layer in zip(retrieves, llm.model.kv_spec.layers, strict=True)
    ]
    return jp.TopTokens(budgets, jp.scores.Streaming(SINKS))


def loss_of_quote(llm: jp.LLM, context: jp.Context, start: int, count: int = 64) -> float:
    """The loss of saying an earlier part of the context again, after its first few tokens."""
    quote = context.token_ids[start : start + count]
    with context.fork() as fork:
        fork.extend(quote[:8])
        return -llm.loglikelihood(fork, [quote[8:]])[0].total / len(quote[8:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--share", type=float, default=0.25, help="of heads that keep everything")
    parser.add_argument("--recent", type=int, default=32)
    parser.add_argument("--length", type=int, default=1000)
    args = parser.parse_args()

    llm = jp.LLM(args.model, max_seqs=1, chunk_size=64)
    noise = np.random.default_rng(0).integers(llm.model.kv_spec.vocab_size, size=args.recent + 200)
    duo = duo_attention(
        llm, far_attention(llm, noise.tolist(), args.recent), args.share, args.recent
    )
    even = round(args.share * args.length + (1 - args.share) * (SINKS + args.recent))
    methods = {
        "full": jp.TopTokens(1.0, duo.score),
        "duo": duo,
        "even": jp.TopTokens(even, duo.score),
    }
    with llm.context(llm.encode(" ".join(topics["specialnames"].split()))[: args.length]) as full:
        for name, method in methods.items():
            with full.fork() as small:
                small.compress(method)
                loss = loss_of_quote(llm, small, start=args.length // 4)
                print(f"{name:>4}: {small.nbytes / full.nbytes:4.0%} of the bytes, loss {loss:.2f}")


if __name__ == "__main__":
    main()
