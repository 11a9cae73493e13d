"""Log-probabilities to train on, from the module that samples."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpaged import validate
from jaxpaged.cache.reference.uncached import Uncached
from jaxpaged.device.forks import check_not_forked
from jaxpaged.errors import not_finite
from jaxpaged.models.forward import Model
from jaxpaged.sampling.draw import log_probability

_ROWS = 128  # Of logits that exist at once. The backward pass computes them again.


def logprobs(
    model: Model,
    tokens: Annotated[ArrayLike, "batch length"],
    lengths: Annotated[ArrayLike, "batch"],
    temperature: ArrayLike = 1.0,
) -> Annotated[Array, "batch length-1"]:
    """Returns the log-probability of each token but the first. It is differentiable, with no cache.

    Args:
        model: A loaded model, or a module of your own with a ``kv_spec``.
        tokens: The ids, padded at the end. Under a trace, a row with an unknown id gives NaN.
        lengths: Each row's length. The result is zero from there on.
        temperature: Divides the logits.
    """
    check_not_forked()
    ids, sizes = validate.int32s("tokens", tokens), validate.int32s("lengths", lengths)
    spec = model.kv_spec
    if ids.ndim != 2 or sizes.shape != ids.shape[:1] or not ids.size:
        raise ValueError(
            f"tokens must be [batch, length], lengths [batch]: got {ids.shape}, {sizes.shape}"
        )
    validate.integer("the length of tokens", ids.shape[1], most=spec.max_positions)
    if not validate.is_traced(temperature) and not 0 < np.asarray(temperature).item() < np.inf:
        raise ValueError(f"temperature is {temperature}, but must be above 0 and finite")
    if not validate.is_traced((ids, sizes)):
        for row, size in zip(np.asarray(ids), np.asarray(sizes), strict=True):
            size = validate.integer("a length", size, least=0, most=len(row))
            validate.in_vocabulary("tokens", row[:size], spec.vocab_size)
    scores = _logprobs(model, ids, sizes, temperature)
    if not validate.is_traced(scores) and jnp.isnan(scores).any():
        raise not_finite("the log-probabilities", _dtype_of(model))
    return scores


def _dtype_of(model: Model) -> np.dtype:
    """Returns the dtype of a model's activations, which a user's own model need not state."""
    token, kv = jnp.zeros(1, jnp.int32), Uncached.begin(model.kv_spec, 1, 1)
    return jax.eval_shape(lambda: model(token, kv)[0]).dtype


@jax.jit
def _logprobs(model: Model, tokens: Array, lengths: Array, temperature: Array) -> Array:
    batch, length = tokens.shape
    live = jnp.arange(length) < lengths[:, None]
    known = (tokens >= 0) & (tokens < model.kv_spec.vocab_size)
    tokens = jnp.where(live & known, tokens, 0).ravel()
    hidden, kv = model(tokens, Uncached.begin(model.kv_spec, batch, length))
    kv.check_complete()

    def in_blocks(x: Array) -> Array:
        rows = min(_ROWS, len(x))
        padded = jnp.pad(x, [(0, -len(x) % rows)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(-1, rows, *x.shape[1:])

    @jax.checkpoint
    def score(block: tuple[Array, Array]) -> Array:
        logits = model.logits(block[0]).astype(jnp.float32) / temperature
        # Beside one infinite logit, every other token would seem merely impossible.
        return jnp.where(logits.max(axis=1) == jnp.inf, jnp.nan, log_probability(logits, block[1]))

    scores = lax.map(score, (in_blocks(hidden), in_blocks(jnp.roll(tokens, -1))))
    scores = scores.ravel()[: batch * length].reshape(batch, length)[:, :-1]
    return jnp.where(
        (known | ~live).all(axis=1, keepdims=True), jnp.where(live[:, 1:], scores, 0), jnp.nan
    )
