"""The log-probabilities of given tokens, and of each row's likeliest."""

import functools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpaged.device.sharding import to_host
from jaxpaged.sampling.draw import in_blocks
from jaxpaged.sampling.logit_adjustments import Logits
from jaxpaged.sampling.params import MAX_LOGPROBS

SIZES = (20, MAX_LOGPROBS)  # Each has a program. Other counts are cut from the next larger.


@jax.jit
def score(logits: Logits, tokens: Array) -> tuple[Array, Array]:
    """Returns each token's log-probability, and the log-sum-exp of its row. All are ``[rows]``."""
    logits = logits.astype(jnp.float32)
    log_total = jax.nn.logsumexp(logits, axis=1)
    return logits[jnp.arange(len(tokens)), tokens] - log_total, log_total


class TopLogprobs:
    """The likeliest tokens of each row, for any of ``counts``. Only ``of`` waits for them."""

    def __init__(self, logits: Logits, log_total: Array, counts: Iterable[int | None]) -> None:
        sizes = sorted({_size_for(count) for count in counts if count})
        self._found = {size: _likeliest(logits, log_total, size) for size in sizes}

    def of(self, row: int, count: int | None) -> dict[int, float] | None:
        """Returns the row's ``count`` likeliest ids with their log-probabilities, in order."""
        if not count:
            return None if count is None else {}
        ids, logprobs = self._on_host[_size_for(count)]
        return dict(zip(ids[row, :count].tolist(), logprobs[row, :count].tolist(), strict=True))

    @functools.cached_property
    def _on_host(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        return jax.tree.map(to_host, self._found)


def _size_for(count: int) -> int:
    return next(size for size in SIZES if size >= count)


@functools.partial(jax.jit, static_argnums=2)
def _likeliest(logits: Array, log_total: Array, count: int) -> tuple[Array, Array]:
    """Finds the best blocks and then their best tokens, which costs less than one long search."""
    rows, vocab = logits.shape
    count = min(count, vocab)
    size = 2 ** round(math.log2(vocab / count) / 2)
    blocks, row = in_blocks(logits.astype(jnp.float32), size, -jnp.inf), jnp.arange(rows)[:, None]
    best = jnp.sort(lax.top_k(blocks.max(axis=2), count)[1])  # In order: a tie goes to the low id.
    values, places = lax.top_k(blocks[row, best].reshape(rows, -1), count)
    return best[row, places // size] * size + places % size, values - log_total[:, None]
