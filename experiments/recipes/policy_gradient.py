"""A policy-gradient loop: fork each prompt, reward the replies, update, and swap the weights in."""

import argparse
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import jaxpaged as jp

SMALL_LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
}


def share_of_even_ids(reply: list[int]) -> float:
    """A reward that means the same for every model."""
    return float(np.mean(np.array(reply) % 2 == 0))


def train(
    llm: jp.LLM,
    prompts: list[list[int]],
    reward: Callable[[list[int]], float],
    optimizer: optax.GradientTransformation,
    *,
    steps: int,
    n: int = 8,
    max_tokens: int = 8,
    trainable: nnx.filterlib.Filter = nnx.Param,
    model: nnx.Module | None = None,
) -> Iterator[float]:
    """Yields each step's mean reward. `llm` serves the newest weights throughout.

    A `model` is trained in place of `llm.model`, which of a quantised base would be a float copy.
    """
    graph, weights, frozen = nnx.split(llm.model if model is None else model, trainable, ...)

    # It donates nothing, since `llm` may be serving these very buffers.
    @jax.jit
    def update(
        weights: nnx.State,
        frozen: nnx.State,
        state: optax.OptState,
        tokens: Array,
        lengths: Array,
        advantages: Array,
    ) -> tuple[nnx.State, optax.OptState]:
        in_reply = jnp.arange(1, tokens.shape[1]) >= lengths[:, None] - max_tokens

        def loss(weights: nnx.State) -> Array:
            logprobs = jp.logprobs(nnx.merge(graph, weights, frozen), tokens, lengths)
            return -jnp.mean(logprobs * in_reply * advantages[:, None])

        updates, state = optimizer.update(jax.grad(loss)(weights), state, weights)
        return optax.apply_updates(weights, updates), state

    state, seeds = optimizer.init(weights), itertools.count()
    for _ in range(steps):
        # Each prompt is computed once and forked. Replies of one length keep the shapes fixed.
        # Under one seed, all prompts would get the same random numbers, so each has its own.
        options = {"n": n, "max_tokens": max_tokens, "ignore_eos": True}
        params = [jp.SamplingParams(seed=next(seeds), **options) for _ in prompts]
        results = llm.generate(prompts, params)
        rewards = np.array([[reward(x.token_ids) for x in result.outputs] for result in results])
        advantages = rewards - rewards.mean(axis=1, keepdims=True)

        rows = [r.prompt_token_ids + x.token_ids for r in results for x in r.outputs]
        lengths = np.array([len(row) for row in rows])
        tokens = np.array([row + [0] * (lengths.max() - len(row)) for row in rows])

        llm.sleep()  # The gradients get the pools' memory.
        weights, state = update(weights, frozen, state, tokens, lengths, advantages.ravel())
        llm.update_weights(jax.block_until_ready(weights))  # The frozen ones stay as they are.
        llm.wake()
        if model is not None:
            nnx.update(model, weights)
        yield float(rewards.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default a small Llama with random weights")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--learning-rate", type=float, help="1e-3, or 1e-5 with --model")
    args = parser.parse_args()

    # In bfloat16, small updates would be rounded away.
    if args.model:
        model = jp.load_model(args.model, dtype="float32")
    else:
        model = jp.init_model(SMALL_LLAMA, dtype="float32")
    sizes = {"num_pages": 64, "max_len": 64, "max_seqs": 8, "chunk_size": 32}
    llm = jp.LLM(model, dtype="float32", copy_weights=False, **sizes)
    prompt = llm.encode("Once upon a time") if llm.tokenizer else [3, 4, 5]
    optimizer = optax.adam(args.learning_rate or (1e-5 if args.model else 1e-3))
    layers = nnx.All(nnx.Param, nnx.PathContains("layers"))  # Not the embeddings or the head.
    rewards = train(llm, [prompt], share_of_even_ids, optimizer, steps=args.steps, trainable=layers)
    for step, reward in enumerate(rewards):
        print(f"step {step:3}: reward {reward:.2f}, {llm.stats().compiles} compiles", flush=True)


if __name__ == "__main__":
    main()
