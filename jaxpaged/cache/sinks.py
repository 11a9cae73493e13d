"""A softmax in which a learned *sink* takes a share of the weight, as in gpt-oss."""

from typing import Any

import jax
from jax import Array


def softmax_with_sinks(logits: Array, sinks: Array | None, axis: Any = -1, **mask: Array) -> Array:
    """Returns the keys' weights, beside any ``sinks`` that broadcast to their sum.

    ``mask`` may be the ``where`` of ``jax.nn.softmax``.
    """
    weights = jax.nn.softmax(logits, axis, **mask)
    if sinks is None:
        return weights
    return weights * jax.nn.sigmoid(jax.nn.logsumexp(logits, axis, keepdims=True, **mask) - sinks)  # type: ignore[call-overload]
