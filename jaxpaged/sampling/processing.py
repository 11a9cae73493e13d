"""Runs a request's ``logits_processor``, as a compiled program of its own."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxpaged.sampling.params import SamplingParams
from jaxpaged.traced import Traced


def frozen(params: SamplingParams, vocab_size: int, max_len: int) -> Traced:
    """The function as it is now. One that cannot work is refused, before any page is taken."""
    assert params.logits_processor is not None
    arguments = *_generated(params, [], max_len), np.zeros(vocab_size, np.float32)
    function = Traced.of(params.logits_processor, *arguments)
    result = jax.eval_shape(Traced.run, function, *arguments)
    if getattr(result, "shape", None) != (vocab_size,):
        raise ValueError(
            f"logits_processor must return logits of shape ({vocab_size},): got {result}"
        )
    return jax.device_put(function)


def process(
    params: SamplingParams, ids: Sequence[int], logits: np.ndarray, max_len: int
) -> np.ndarray:
    """One row of logits, after the reply's ``ids``. Raises if no token is left to draw."""
    assert isinstance(params.logits_processor, Traced), "`Sampler.check` has frozen it"
    result = params.logits_processor.run(*_generated(params, ids, max_len), logits)
    processed = np.minimum(np.asarray(result, np.float32), np.finfo(np.float32).max)
    if not processed.max() > -np.inf:
        raise ValueError(
            f"logits_processor gave a NaN, or -inf for every token, after {len(ids)} tokens: "
            "it must leave one to draw"
        )
    return processed


def _generated(
    params: SamplingParams, ids: Sequence[int], max_len: int
) -> tuple[np.ndarray, np.int32]:
    padded = np.zeros(min(params.max_tokens, max_len), np.int32)
    padded[: len(ids)] = ids
    return padded, np.int32(len(ids))
