"""A model that is none of our families, built from public names alone, and its NumPy twin."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxpaged as jp

WINDOW, HEADS, DIM = 70, 2, 32


class Toy(nnx.Module):
    """Learned positions, a sliding layer and a global one, with one KV head and no MLP."""

    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        layers = [jp.LayerSpec(HEADS, 1, DIM, window=WINDOW), jp.LayerSpec(HEADS, 1, DIM)]
        self.kv_spec = jp.KVSpec(layers, vocab_size=256, max_positions=512)
        self.embed = nnx.Param(rngs.normal((256, HEADS * DIM)))
        self.place = nnx.Param(rngs.normal((512, HEADS * DIM)))
        self.qkv = nnx.Param(rngs.normal((2, HEADS * DIM, (HEADS + 2) * DIM)) / 8)

    def __call__(self, tokens, kv):
        x = self.embed[tokens] + self.place[kv.positions]
        for layer in range(2):
            heads = (x @ self.qkv[layer]).reshape(len(x), -1, DIM)
            out, kv = kv.attend(layer, *jnp.split(heads, [HEADS, HEADS + 1], axis=1))
            x += out.reshape(x.shape)
        return x, kv

    def logits(self, hidden):
        return hidden @ self.embed[...].T / 8


@dataclasses.dataclass
class View:
    """One layer just after a token, for a policy written on sets of page numbers."""

    length: int
    window: int
    pages: list
    keys: np.ndarray
    values: np.ndarray
    weights: np.ndarray

    def sees(self, page):
        return (page + 1) * 16 > self.length - self.window + 1

    def mass(self, page):
        return self.weights[:, page * 16 : page * 16 + 16].sum()

    def key_norm(self, page):
        return np.linalg.norm(self.keys[page * 16 : page * 16 + 16], axis=1).mean()

    def value_size(self, page):
        return np.abs(self.values[page * 16 : page * 16 + 16]).sum()


def masked_run(toy, tokens, policies=None, interval=None):
    """The logits in float64, and each group's resident pages at the end."""
    embed, place, qkv = (np.asarray(x[...], np.float64) for x in (toy.embed, toy.place, toy.qkv))
    x, kept = embed[tokens] + place[: len(tokens)], {}
    for layer, (group, window) in enumerate({"sliding": WINDOW, "global": 10**6}.items()):
        heads, pages = (x @ qkv[layer]).reshape(len(x), -1, DIM), set()
        for t in range(len(tokens)):
            pages.add(t // 16)
            keys, values = heads[: t + 1, HEADS], heads[: t + 1, HEADS + 1]
            seen = [s // 16 in pages and s > t - window for s in range(t + 1)]
            weights = np.exp(heads[t, :HEADS] @ keys.T / DIM**0.5) * seen
            weights /= weights.sum(axis=1, keepdims=True)
            x[t] += (weights @ values).ravel()
            if group in (policies or {}) and (t + 1) % interval == 0:
                pages &= set(
                    policies[group](View(t + 1, window, sorted(pages), keys, values, weights))
                )
        kept[group] = sorted(pages)
    return x @ embed.T / 8, kept
