"""A Flax model that is none of the built-in families, on the paged cache and through `LLM`."""

import argparse
from typing import Any

from flax import nnx
from jax import Array

import jaxpaged as jp

VOCAB, POSITIONS, HEADS, DIM, WINDOW = 256, 512, 2, 64, 24
WIDTH = HEADS * DIM


class Block(nnx.Module):
    """Attention with one KV head, and an MLP beside it rather than after it."""

    def __init__(self, index: int, rngs: nnx.Rngs) -> None:
        self.index = index
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.Linear(WIDTH, (HEADS + 2) * DIM, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: Array, kv: Any) -> tuple[Array, Any]:
        normed = self.norm(x)
        heads = self.qkv(normed).reshape(len(x), HEADS + 2, DIM)
        attended, kv = kv.attend(self.index, heads[:, :-2], heads[:, -2:-1], heads[:, -1:])
        return x + self.out(attended.reshape(x.shape)) + self.down(nnx.relu(self.up(normed))), kv


class OwnModel(nnx.Module):
    """Learned positions, a sliding layer and a global one. The cache needs only three members."""

    def __init__(self, seed: int = 0) -> None:
        rngs = nnx.Rngs(seed)
        layers = jp.LayerSpec(HEADS, 1, DIM, window=WINDOW), jp.LayerSpec(HEADS, 1, DIM)
        self.kv_spec = jp.KVSpec(layers, vocab_size=VOCAB, max_positions=POSITIONS)
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.place = nnx.Embed(POSITIONS, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(index, rngs) for index in range(len(layers))])
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, tokens: Array, kv: Any) -> tuple[Array, Any]:
        # Many sequences are packed on one axis, so only the cache knows a token's position.
        x = self.embed(tokens) + self.place(kv.positions)
        for block in self.blocks:
            x, kv = block(x, kv)
        return x, kv

    def logits(self, hidden: Array) -> Array:
        return self.head(hidden)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the random weights")
    model, prompt = OwnModel(parser.parse_args().seed), list(range(64))

    paged = jp.PagedKV.create(model.kv_spec, num_pages=8, max_seqs=1, max_len=64)
    dense = jp.DenseKV.create(model.kv_spec, max_seqs=1, max_len=64)
    got, want = (jp.step(model, kv, jp.Batch.pack({0: prompt}))[0] for kv in (paged, dense))
    print(f"paged and dense logits differ by at most {abs(got - want).max():.1e}")

    llm = jp.LLM(model, num_pages=32, max_seqs=2, chunk_size=32)
    [result] = llm.generate(prompt, jp.SamplingParams(n=2, max_tokens=12, seed=0), keep=True)
    for output in result.outputs:
        print(output.token_ids, output.context.pages)


if __name__ == "__main__":
    main()
