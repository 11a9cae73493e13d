"""Scores a known answer under the ``loss`` task, and compares its odds with the full cache's."""

from typing import Annotated

import numpy as np
from scipy.special import log_softmax, rel_entr

from jaxpaged.api.context import Context

LogProbs = Annotated[np.ndarray, "answer vocab"]


def predict(context: Context, asked: list[int], answer: list[int]) -> LogProbs:
    """Extends a context by a question and its answer. Returns the odds before each answer token."""
    first = context.extend(asked)[None]
    later = [context.extend(answer[:-1], all_logits=True)] if answer[:-1] else []
    return log_softmax(np.concatenate([first, *later]), axis=1)


def outcome(got: LogProbs, full: LogProbs, answer: list[int]) -> dict[str, float]:
    """Returns the answer's negative log-likelihood and the KL from ``full``, in nats a token."""
    return {
        "score": -float(got[np.arange(len(answer)), answer].mean(dtype=np.float64)),
        "kl": float(np.mean([_divergence(*pair) for pair in zip(full, got, strict=True)])),
    }


def _divergence(full: np.ndarray, got: np.ndarray) -> float:
    # Normalised again in float64, as a divergence may be smaller than float32's rounding.
    wanted, found = (np.exp(log_softmax(x.astype(np.float64))) for x in (full, got))
    return max(float(rel_entr(wanted, np.maximum(found, np.finfo(float).tiny)).sum()), 0.0)
