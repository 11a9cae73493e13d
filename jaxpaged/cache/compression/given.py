"""An array of numbers that stands for a score."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.compression.tokens import Scores, Tokens
from jaxpaged.cache.protocols import Score
from jaxpaged.cache.spec import KVSpec


class GivenScores:
    """Looks scores up in a copy of ``[layers, kv_heads, tokens]``, as ``Context.scores`` gives."""

    def __init__(self, scores: Annotated[np.ndarray | Array, "layers kv_heads tokens"]) -> None:
        if scores.ndim != 3 or not (
            scores.dtype == bool or jnp.issubdtype(scores.dtype, jnp.number)
        ):
            raise ValueError(
                "an array of scores must be numbers [layers, kv_heads, tokens]: "
                f"got {scores.dtype}{list(scores.shape)}"
            )
        self.shape = scores.shape
        self._scores = scores if validate.is_traced(scores) else np.array(scores, np.float32)

    def check(self, spec: KVSpec, length: int | None) -> None:
        """Raises ``ValueError`` unless it suits a sequence of that length, if that is known."""
        wanted = (*spec.model_shape, self.shape[2] if length is None else length)
        if self.shape != wanted:
            raise ValueError(
                f"the scores have the shape {self.shape}, but this sequence needs [layers, "
                f"kv_heads, tokens], which is {wanted}"
            )

    def __call__(self, tokens: Tokens) -> Scores:
        kv_heads, size = tokens.positions.shape
        own = self._scores[tokens.layer, :kv_heads]
        # To few sizes, so that another sequence's array compiles nothing.
        doublings = max((own.shape[1] - 1) // size, 0).bit_length()
        padding = (0, 0), (0, size * 2**doublings - own.shape[1])
        padded = own.__array_namespace__().pad(own, padding, constant_values=np.nan)
        return jnp.take_along_axis(padded, tokens.positions, axis=1, mode="fill")

    def __repr__(self) -> str:
        return f"<scores of shape {self.shape}>"


def given_in(score: Any) -> GivenScores | None:
    """Returns the array that a score is, or that it has as a ``score`` of its own."""
    if score is None or isinstance(score, GivenScores):
        return score
    inner = vars(score).get("score") if hasattr(score, "__dict__") else None
    return given_in(inner)


def check_serves_any_sequence(score: Score) -> None:
    if given_in(score):
        raise ValueError(
            "an array holds the scores of one sequence, so it cannot be a retention's: pass it "
            "to compress, or give the retention a function of Tokens"
        )


def checked_score(score: Any) -> Score:
    """Returns the score that an argument stands for, or raises ``TypeError``."""
    if isinstance(score, np.ndarray | jax.Array):
        return GivenScores(score)
    if isinstance(score, type) or not callable(score):
        raise TypeError(
            "score must be a function of Tokens, such as one of jp.scores, or an array from "
            f"ctx.scores, not {score!r:.80}"
        )
    return score
