"""R-KV (Cai et al., 2025): in a long reply, keep tokens that get attention and are no repeats."""

import argparse
import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxpaged as jp


@dataclasses.dataclass(frozen=True)
class RKV:
    """A score: ``mix`` of a token's importance, less the rest of its redundancy."""

    window: int = 8  # The last queries, which vote and always stay.
    kernel: int = 7
    mix: float = 0.1
    similar: float = 0.5  # The cosine above which two keys count as repeats.

    @property
    def always_keeps(self) -> int:
        return self.window

    def __call__(self, tokens: jp.Tokens) -> Array:
        kv_heads, size = tokens.positions.shape
        is_recent = tokens.positions >= tokens.length - self.window
        weights = tokens.attention(self.window).reshape(kv_heads, -1, self.window, size)
        votes = jnp.where(is_recent, 0, weights.max(axis=1).mean(axis=1))
        importance = lax.reduce_window(votes, 0.0, lax.max, (1, self.kernel), (1, 1), "SAME")
        redundancy = jax.vmap(self._redundancy)(tokens.keys, tokens.filled)
        return jnp.where(is_recent, jnp.inf, self.mix * importance - (1 - self.mix) * redundancy)

    def _redundancy(self, keys: Array, filled: Array) -> Array:
        """How like the others each key of one head is. The newest of a key's repeats is spared."""
        units = keys / jnp.maximum(jnp.linalg.norm(keys, axis=1, keepdims=True), 1e-12)
        ranks = jnp.arange(len(keys))

        def newest_repeat(rank: Array) -> tuple[Array, Array]:
            cosines = jnp.where(ranks == rank, 0, units @ units[rank])
            newest = jnp.where(cosines > self.similar, ranks, -1).max()
            return newest, jnp.where(newest >= 0, cosines[newest], 0)

        newest, cosines = lax.map(newest_repeat, ranks, batch_size=256)  # With no square array.
        sums = (units @ units.sum(axis=0) - 1).at[newest].add(-cosines)
        return jax.nn.softmax(sums / filled.sum(), where=filled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Explain, step by step, how to bake a loaf of bread.")
    parser.add_argument("--budget", type=int, default=96)
    parser.add_argument("--interval", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=300)
    args = parser.parse_args()

    policy = jp.TopTokens(args.budget, RKV(), interval=args.interval)
    llm = jp.LLM(args.model, retention=policy, max_seqs=1, chunk_size=64)
    prompt = llm.tokenizer.encode_chat([{"role": "user", "content": args.prompt}])
    with llm.context(prompt) as context:
        print(context.generate(jp.SamplingParams(temperature=0, max_tokens=args.max_tokens)).text)
        held = context.kept().share.sum()
        print(f"\nA head holds {held:.0f} of {len(context)} tokens, in {context.nbytes:,} bytes.")


if __name__ == "__main__":
    main()
