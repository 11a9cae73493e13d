"""What a 2-bit or 4-bit cache loses, quantised in the style of KIVI (Liu et al., 2024).

The numbers are rounded and stored as floats again, so this measures quality and saves no memory.
"""

import argparse
import dataclasses
import math
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxpaged as jp


def quantise(x: Array, bits: int, axis: int, group: int) -> Array:
    """Rounds each `group` along `axis` to `2**bits` even levels, from its least to its greatest."""
    grouped = x.reshape(*x.shape[:axis], x.shape[axis] // group, group, *x.shape[axis + 1 :])
    least, most = grouped.min(axis + 1, keepdims=True), grouped.max(axis + 1, keepdims=True)
    step = jnp.where(most > least, (most - least) / (2**bits - 1), 1)
    return (least + step * jnp.round((grouped - least) / step)).reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class Kivi:
    """A transform. It leaves the last `residual` tokens, and any before that fill no group."""

    bits: int
    group: int = 32
    residual: int = 32

    def __post_init__(self) -> None:
        if min(self.bits, self.group) < 1 or self.residual < 0:
            raise ValueError(f"{self} needs bits and a group above 0, and no negative residual")

    def __call__(self, layer: int, keys: Array, values: Array) -> tuple[Array, Array]:
        # Under `jit`, `kv.transform` pads the tokens with zeros, which must not count as recent.
        numbers = jnp.arange(1, len(keys) + 1)[:, None, None]
        count, whole = (numbers * (keys != 0)).max(), len(keys) // self.group * self.group
        is_old = numbers <= (count - self.residual) // self.group * self.group
        # A key's outliers stay in a few channels, so a group is one channel of several tokens.
        # A value has no such channels, so a group is several channels of one token.
        new_keys = jnp.concat([quantise(keys[:whole], self.bits, 0, self.group), keys[whole:]])
        new_values = quantise(values, self.bits, 2, math.gcd(self.group, values.shape[2]))
        return jnp.where(is_old, new_keys, keys), jnp.where(is_old, new_values, values)


def logprobs_after(context: jp.Context, transform: Kivi | None, tokens: list[int]) -> np.ndarray:
    """Row `i` predicts `tokens[i + 1]`. An edit cannot change the prediction of the first."""
    with context.fork() as fork:
        if transform is not None:
            fork.transform(transform)
        return np.asarray(jax.nn.log_softmax(fork.extend(tokens[:-1], all_logits=True)))


def compare(
    context: jp.Context, transforms: list[Kivi], tokens: list[int]
) -> dict[str, tuple[float, float]]:
    """For the untouched cache and each transform, the loss of `tokens` and the KL divergence."""
    found = {"untouched": (exact := logprobs_after(context, None, tokens))}
    found |= {f"{x.bits} bits": logprobs_after(context, x, tokens) for x in transforms}
    return {
        name: (
            -float(x[np.arange(len(x)), tokens[1:]].mean()),
            float((np.exp(exact) * (exact - x)).sum(axis=1).mean()),
        )
        for name, x in found.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 2])
    parser.add_argument("--group", type=int, default=32)
    parser.add_argument("--residual", type=int, default=32)
    parser.add_argument("--length", type=int, default=1024, help="tokens in the quantised cache")
    args = parser.parse_args()

    transforms = [Kivi(bits, args.group, args.residual) for bits in args.bits]
    llm = jp.LLM(args.model, max_seqs=1, chunk_size=64)
    tokens = llm.encode(" ".join(topics["specialnames"].split()))
    if not 0 < args.length <= len(tokens) - 257:
        parser.error(f"--length must be from 1 to {len(tokens) - 257}")
    with llm.context(tokens[: args.length]) as context:
        results = compare(context, transforms, tokens[args.length :][:257])
    for name, (loss, divergence) in results.items():
        print(f"{name:>9}: loss {loss:.3f}, KL from the untouched cache {divergence:.4f}")


if __name__ == "__main__":
    main()
