"""A layer's attention map. The kernels never form one, so it is rebuilt from the cached keys."""

import argparse
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from matplotlib.figure import Figure

import jaxpaged as jp


class Tap:
    """Stands in for `kv`, and notes one layer's normed and scaled queries, and its output."""

    def __init__(self, kv: Any, layer: int) -> None:
        self.kv, self.layer, self.positions = kv, layer, kv.positions

    def attend(self, layer: int, q: Array, *projections: Any, **options: Any) -> tuple[Array, Self]:
        out, self.kv = self.kv.attend(layer, q, *projections, **options)
        if layer == self.layer:
            q = q.astype(jnp.float32)
            if (weight := options.get("q_norm")) is not None:
                q *= weight / jnp.sqrt((q**2).mean(-1, keepdims=True) + options.get("eps", 1e-6))
            self.seen = jnp.stack([q * (options.get("scale") or q.shape[-1] ** -0.5), out], axis=1)
        return out, self


class Tapped(nnx.Module):
    """A model whose "logits" are what the tap saw, which is how they get out of a step."""

    def __init__(self, model: nnx.Module, layer: int) -> None:
        self.model, self.layer, self.kv_spec = model, layer, model.kv_spec

    def __call__(self, tokens: Array, kv: Any) -> tuple[Array, Any]:
        _, tap = self.model(tokens, Tap(kv, self.layer))
        return tap.seen.reshape(len(tokens), -1), tap.kv

    def logits(self, hidden: Array) -> Array:
        return hidden


class Attention(NamedTuple):
    weights: Annotated[np.ndarray, "heads queries keys"]
    values: Annotated[np.ndarray, "keys heads dim"]  # From the cache, repeated for each head.
    output: Annotated[np.ndarray, "queries heads dim"]  # What the kernels gave the model.


def rotate(q: Annotated[np.ndarray, "tokens heads dim"], rope: jp.Rope) -> np.ndarray:
    """RoPE from position 0. Each dim of the first half turns with its twin in the second."""
    real, imaginary = np.split(q, 2, axis=-1)
    pairs, angles = real + 1j * imaginary, np.arange(len(q))[:, None, None] * rope.frequencies
    pairs[..., : len(rope.frequencies)] *= rope.magnitude * np.exp(1j * angles)
    return np.concatenate([pairs.real, pairs.imag], axis=-1)


def attention_map(model: nnx.Module, tokens: list[int], layer: int) -> Attention:
    layers, size = model.kv_spec.layers, len(tokens)
    if layer not in range(len(layers)):
        raise ValueError(f"layer is {layer}, but the model has layers 0 to {len(layers) - 1}")
    spec = layers[layer]
    # The early queries saw pages that a window would have released by the end.
    kv = jp.PagedKV.create(
        model.kv_spec, num_pages=size // 16 + 1, max_seqs=1, max_len=size, retention=jp.KeepAll()
    )
    seen, kv, status = jp.step(Tapped(model, layer), kv, jp.Batch.pack({0: tokens}), True)
    if status[0] != jp.Status.OK:
        raise ValueError(f"the cache refused the tokens: {jp.Status(int(status[0])).name}")
    queries, output = np.asarray(seen).reshape(size, 2, spec.q_heads, -1).swapaxes(0, 1)
    queries = rotate(queries, spec.rope) if spec.rope else queries

    cached = kv.read(0, layer)  # Its keys are normed and rotated already.
    keys, values = (
        np.asarray(x, np.float32)[:size].repeat(spec.q_heads // spec.kv_heads, axis=1)
        for x in (cached.keys, cached.values)
    )
    age = np.arange(size)[:, None] - np.asarray(cached.positions)[:size]
    visible = (age >= 0) & (age < (spec.window or size))
    scores = np.where(visible, np.einsum("qhd,khd->hqk", queries, keys), -np.inf)
    return Attention(np.asarray(jax.nn.softmax(scores)), values, output)


def draw(weights: Annotated[np.ndarray, "heads queries keys"], title: str) -> Figure:
    columns = int(np.ceil(len(weights) ** 0.5))
    rows = -(-len(weights) // columns)
    figure = Figure(figsize=(2.6 * columns + 1, 2.6 * rows + 0.6), layout="constrained")
    for head, square in enumerate(weights):
        axes = figure.add_subplot(rows, columns, head + 1, title=f"head {head}")
        image = axes.imshow(np.ma.masked_equal(square, 0).clip(1e-3), norm="log", vmin=1e-3, vmax=1)
    figure.colorbar(image, ax=figure.axes, label="weight")
    figure.suptitle(title)
    figure.supxlabel("key position")
    figure.supylabel("query position")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The cat sat on the mat, and the dog on the log. " * 3)
    parser.add_argument("--layer", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("attention.png"))
    parser.add_argument("--overwrite", action="store_true", help="replace --out")
    args = parser.parse_args()
    out = args.out if args.out.suffix else args.out.with_suffix(".png")  # As matplotlib would.
    if out.exists() and not args.overwrite:
        parser.error(f"{out} exists: choose another --out, or give --overwrite")

    model = jp.load_model(args.model)
    if model.text.tokenizer is None:
        parser.error(f"{args.model} has no tokenizer to read the prompt with")
    found = attention_map(model, model.text.tokenizer.encode(args.prompt), args.layer)
    draw(found.weights, f"{args.model}, layer {args.layer}").savefig(out)
    error = abs(np.einsum("hqk,khd->qhd", found.weights, found.values) - found.output).max()
    print(f"wrote {out}; the map times the values is within {error:.1e} of the layer's output")


if __name__ == "__main__":
    main()
