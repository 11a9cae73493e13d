"""The model with no pages, as differentiable functions of its weights and of a past."""

import functools
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpaged import validate
from jaxpaged.cache.past.value import Past, checked_past
from jaxpaged.cache.reference.uncached import CAPTURABLE, Uncached
from jaxpaged.cache.spec import KVSpec
from jaxpaged.device.forks import check_not_forked
from jaxpaged.errors import not_finite
from jaxpaged.models.forward import Model
from jaxpaged.sampling.draw import log_probability

_ROWS = 128  # Of logits that exist at once. The backward pass computes them again.


class Forward(NamedTuple):
    """What ``forward`` returns. Every array is float32.

    Attributes:
        logits: ``[n, vocab]``, where row ``i`` follows token ``i``.
        past: The past that it was given, with these tokens appended.
        captured: By name and then by layer, what ``capture`` asked for.
        scales: By layer, the factor on the product of a query and a key.
    """

    logits: Annotated[Array, "n vocab"]
    past: Past
    captured: dict[str, dict[int, Array]]
    scales: dict[int, Annotated[Array, ""]]


def forward(
    model: Model,
    tokens: Annotated[ArrayLike, "n"],
    past: Past | None = None,
    capture: str | Iterable[str] = (),
) -> Forward:
    """Runs one sequence with no pages. It works under ``grad``, ``jit`` and ``vmap``.

    Args:
        model: A loaded model, or a module of your own with a ``kv_spec``.
        tokens: The ids. Under a trace, an unknown id or position makes the logits NaN.
        past: What comes before them.
        capture: Any of ``"hidden"``, attention's normed input ``[n, width]``; ``"queries"``, normed
            and rotated, ``[n, heads, dim]``; and ``"attention"``, the weights ``[heads, n, slots]``
            over the slots of the result's past.
    """
    check_not_forked()
    ids, spec = validate.int32s("tokens", tokens), model.kv_spec
    if ids.ndim != 1 or not ids.size:
        raise ValueError(f"tokens must be a flat list of one id or more: got the shape {ids.shape}")
    names = [capture] if isinstance(capture, str) else capture
    wanted = tuple(sorted({validate.choice("each of capture", x, CAPTURABLE) for x in names}))
    past = _past_with_room(past, len(ids), spec)
    if not validate.is_traced(ids):
        validate.in_vocabulary("tokens", np.asarray(ids), spec.vocab_size)
    result, overflowed = _forward(model, ids, past, wanted)
    if validate.is_traced(overflowed):
        return result
    if overflowed:
        raise not_finite("the logits", _dtype_of(model))
    numbers = {"length": int(result.past.length), "rope_offset": int(result.past.rope_offset)}
    return result._replace(past=result.past.replace(**numbers))


def logprobs(
    model: Model,
    tokens: Annotated[ArrayLike, "batch length"],
    lengths: Annotated[ArrayLike, "batch"],
    temperature: ArrayLike = 1.0,
    past: Past | None = None,
) -> Annotated[Array, "batch length-1"]:
    """Returns the log-probability of each token but the first. It is differentiable, with no pages.

    Args:
        model: A loaded model, or a module of your own with a ``kv_spec``.
        tokens: The ids, padded at the end. Under a trace, a row with an unknown id gives NaN.
        lengths: Each row's length. The result is zero from there on.
        temperature: Divides the logits.
        past: What comes before every row.
    """
    check_not_forked()
    ids, sizes = validate.int32s("tokens", tokens), validate.int32s("lengths", lengths)
    spec = model.kv_spec
    if ids.ndim != 2 or sizes.shape != ids.shape[:1] or not ids.size:
        raise ValueError(
            f"tokens must be [batch, length], lengths [batch]: got {ids.shape}, {sizes.shape}"
        )
    past = _past_with_room(past, ids.shape[1], spec)
    if not validate.is_traced(temperature) and not 0 < np.asarray(temperature).item() < np.inf:
        raise ValueError(f"temperature is {temperature}, but must be above 0 and finite")
    if not validate.is_traced((ids, sizes)):
        for row, size in zip(np.asarray(ids), np.asarray(sizes), strict=True):
            size = validate.integer("a length", size, least=0, most=len(row))
            validate.in_vocabulary("tokens", row[:size], spec.vocab_size)
    scores = _logprobs(model, ids, sizes, temperature, past)
    if not validate.is_traced(scores) and jnp.isnan(scores).any():
        raise not_finite("the log-probabilities", _dtype_of(model))
    return scores


def _past_with_room(past: Any, count: int, spec: KVSpec) -> Past | None:
    """Checks a past, and that the model knows the positions of ``count`` tokens after it."""
    validate.integer("the length of tokens", count, most=spec.max_positions)
    if past is None:
        return None
    past = checked_past(past, spec)
    if not validate.is_traced(has_room := _has_room(past, count, spec)) and not has_room:
        raise ValueError(
            f"{count:,} tokens after a past of length {past.length:,} would pass the "
            f"{spec.max_positions:,} positions that the model knows"
        )
    return past


def _has_room(past: Past | None, count: int, spec: KVSpec) -> Any:
    return past is None or past.length - past.rope_offset + count <= spec.max_positions


def _dtype_of(model: Model) -> np.dtype:
    """Returns the dtype of a model's activations, which a user's own model need not state."""
    token, kv = jnp.zeros(1, jnp.int32), Uncached.begin(model.kv_spec, 1, 1)
    return jax.eval_shape(lambda: model(token, kv)[0]).dtype


@functools.partial(jax.jit, static_argnums=3)
def _forward(
    model: Model, tokens: Array, past: Past | None, capture: tuple[str, ...]
) -> tuple[Forward, Array]:
    """Also returns whether the logits have overflowed."""
    spec, known = model.kv_spec, (tokens >= 0) & (tokens < model.kv_spec.vocab_size)
    kv = Uncached.begin(spec, 1, len(tokens), past, capture)
    hidden, kv = model(jnp.where(known, tokens, 0), kv)
    kv.check_complete()
    is_sound = known.all() & _has_room(past, len(tokens), spec)
    logits = model.logits(hidden).astype(jnp.float32) + jnp.where(is_sound, 0, jnp.nan)
    # A model may rule tokens out with -inf, so only the best logit has to be finite.
    overflowed = ~jnp.isfinite(logits.max(axis=1)).all()
    return Forward(logits, kv.extended_past(), kv.captured, kv.scales), overflowed


@jax.jit
def _logprobs(
    model: Model, tokens: Array, lengths: Array, temperature: Array, past: Past | None
) -> Array:
    batch, length = tokens.shape
    live = jnp.arange(length) < lengths[:, None]
    known = (tokens >= 0) & (tokens < model.kv_spec.vocab_size)
    tokens = jnp.where(live & known, tokens, 0).ravel()
    hidden, kv = model(tokens, Uncached.begin(model.kv_spec, batch, length, past))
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
    is_sound = (known | ~live).all(axis=1, keepdims=True) & _has_room(past, length, model.kv_spec)
    return jnp.where(is_sound, jnp.where(live[:, 1:], scores, 0), jnp.nan)
