"""What the recipes that fit a cache share: a document, text to fit to, and a measure of the fit."""

import argparse
from pydoc_data.topics import topics
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxpaged as jp

Rows = Annotated[np.ndarray, "rows tokens"]

UNSEEN = 128  # Tokens of the text that really follows a document, which nothing is fitted to.
_CUE = 6


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--topic", default="specialnames", help="a page of Python's manual")
    parser.add_argument("--length", type=int, default=960, help="tokens in the document")
    parser.add_argument("--keep", type=int, default=96, help="tokens in the small cache")
    return parser


def read_topic(llm: jp.LLM, topic: str, length: int) -> tuple[list[int], list[int]]:
    """Returns a document of that length, and the tokens that follow it."""
    if topic not in topics:
        raise ValueError(f"there is no topic {topic!r}: choose from {', '.join(sorted(topics))}")
    tokens = llm.encode(" ".join(topics[topic].split()))
    if not 2 * _CUE <= length <= len(tokens) - UNSEEN:
        raise ValueError(f"for {topic}, --length must be from {2 * _CUE} to {len(tokens) - UNSEEN}")
    return tokens[:length], tokens[length:][:UNSEEN]


def self_study(
    llm: jp.LLM, context: jp.Context, rows: int, tokens: int = 64, seed: int = 0
) -> Rows:
    """Samples text after a document. Every other row starts with a quote, to prompt more."""
    document, rng, studied = context.token_ids, np.random.default_rng(seed), []
    for row in range(rows):
        studied.append(fork := context.fork())
        if row % 2:
            fork.extend(document[rng.integers(len(document) - _CUE) :][:_CUE])
    params = [
        jp.SamplingParams(max_tokens=tokens, seed=int(x), ignore_eos=True)
        for x in rng.integers(2**31, size=rows)
    ]
    replies = llm.generate(studied, params)
    texts = [(x.prompt_token_ids + x.outputs[0].token_ids)[len(document) :] for x in replies]
    return np.array([text[:tokens] for text in texts])


def divergence(want: Annotated[Array, "... vocab"], got: Annotated[Array, "... vocab"]) -> Array:
    """Returns the mean KL divergence of the second logits from the first."""
    want, got = jax.nn.log_softmax(want), jax.nn.log_softmax(got)
    return (jnp.exp(want) * (want - got)).sum(axis=-1).mean()


def logits_after(model: Any, past: jp.Past, rows: Rows) -> Annotated[Array, "rows tokens vocab"]:
    return jax.vmap(lambda tokens: jp.forward(model, tokens, past).logits)(rows)


def served(llm: jp.LLM, past: jp.Past, tokens: list[int]) -> Annotated[np.ndarray, "tokens vocab"]:
    """Returns the engine's logits after each of these tokens, which follow a past."""
    with llm.context(tokens[:1], past=past) as context:
        return np.vstack([context.logits, context.extend(tokens[1:], all_logits=True)])


def report(llm: jp.LLM, full: jp.Past, unseen: list[int], **pasts: jp.Past) -> None:
    want = served(llm, full, unseen)
    for name, past in pasts.items():
        print(f"{name}: KL {divergence(want, served(llm, past, unseen)):.3f} on unseen text")


def evicted(context: jp.Context, method: Any) -> jp.Past:
    with context.fork() as small:
        small.compress(method)
        return small.past()
