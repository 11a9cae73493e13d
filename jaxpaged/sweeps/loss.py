"""Scores a known answer under the ``loss`` task, and compares its odds with the full cache's."""

from collections.abc import Iterable, Iterator
from typing import Annotated

import numpy as np
from scipy.special import log_softmax

from jaxpaged.api.context import Context

Logits = Annotated[np.ndarray, "vocab"]

_AT_ONCE = 128  # Tokens whose logits come to the host together.


def predictions(context: Context, asked: list[int], answer: list[int]) -> Iterator[Logits]:
    """Extends a context by a question and its answer, and yields the logits before each token."""
    yield context.extend(asked)
    for first in range(0, len(answer) - 1, _AT_ONCE):
        yield from context.extend(answer[:-1][first : first + _AT_ONCE], all_logits=True)


def outcome(
    got: Iterable[Logits], full: list[Logits] | None, answer: list[int]
) -> dict[str, float]:
    """Returns the answer's negative log-likelihood and the KL from ``full``, in nats a token."""
    loss = divergence = 0.0
    for nth, logits in enumerate(got):
        logprobs = log_softmax(logits.astype(np.float64))  # A KL may be under float32's rounding.
        loss -= logprobs[answer[nth]]
        if full is not None:
            wanted = log_softmax(full[nth].astype(np.float64))
            divergence += max(np.exp(wanted) @ (wanted - logprobs), 0)
    totals = {"score": loss} | ({} if full is None else {"kl": divergence})
    return {name: float(total) / len(answer) for name, total in totals.items()}
