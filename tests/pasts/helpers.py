"""Pasts as a researcher would make them."""

import functools

import jax
import numpy as np

import jaxpaged as jp
from tests.support import ids

LENGTH = 70


def on_host(past):
    """A copy whose arrays can be changed in place."""
    return jax.tree.map(lambda x: np.array(x) if np.ndim(x) else x, past)


@functools.cache
def _whole(model):
    return jp.forward(model, ids(0, LENGTH)).past


def whole(model):
    """The past of ``ids(0, LENGTH)``."""
    return on_host(_whole(model))


def fitted(model):
    """A past with a bias on every key, gaps in its windows, and global heads of uneven lengths."""
    past, rng = whole(model), np.random.default_rng(0)
    for layer, bias in past.bias.items():
        is_global = model.kv_spec.layers[layer].window is None
        kept = rng.random(bias.shape) < (
            rng.uniform(0.05, 0.5, bias.shape[1]) if is_global else 0.8
        )
        bias[:] = np.where(kept, rng.normal(size=bias.shape), -np.inf)
    return past


def with_slots(past, choose):
    """The past of ``choose(layer, array)`` for each of its arrays."""
    fields = {name: getattr(past, name) for name in ("keys", "values", "bias", "positions")}
    return past.replace(**{k: {i: choose(i, x) for i, x in v.items()} for k, v in fields.items()})
