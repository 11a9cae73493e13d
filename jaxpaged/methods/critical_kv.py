"""Feng et al., "Identify Critical KV Cache in LLM Inference from an Output Perturbation
Perspective"."""

import dataclasses
import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpaged import validate
from jaxpaged.cache.compression.given import checked_score
from jaxpaged.cache.compression.tokens import Scores, Tokens
from jaxpaged.cache.protocols import Score
from jaxpaged.cache.registry import register
from jaxpaged.methods.budgets import Share

_TOKENS_AT_ONCE = 256  # Their projected values are `[heads, tokens, width]`.

ByToken = Annotated[Array, "tokens"]


@register
@dataclasses.dataclass(frozen=True)
class CriticalKV:
    """Weighs another score by how much each value would add to the residual stream.

    Whatever number of tokens a head keeps, ``first_share`` of them are the best under ``score``
    alone, and the others are the best under the weighted score.

    Args:
        score: A score that stands for attention, such as ``SnapKV()`` or ``ExpectedAttention()``.
        epsilon: What is added to that score before it is weighed.
        first_share: From 0 to 1.

    Paper: https://arxiv.org/abs/2502.03805
    """

    score: Score
    epsilon: float = 1e-4
    first_share: float = 0.5

    def __post_init__(self) -> None:
        store = functools.partial(object.__setattr__, self)
        store("score", checked_score(self.score))
        store("epsilon", validate.number("epsilon", self.epsilon))
        store("first_share", validate.number("first_share", self.first_share, most=1))

    def __getattr__(self, name: str) -> Any:
        if name in ("always_keeps", "note", "tally", "probes"):  # It needs what its score needs.
            return getattr(self.score, name)
        raise AttributeError(name)

    def __call__(self, tokens: Tokens) -> Scores:
        plain = self.score(tokens)
        weighted = (plain + self.epsilon) * _projected_norms(
            tokens.values, tokens.output_projection
        )
        weighted = jnp.where(jnp.isinf(plain), plain, weighted)
        both = (jnp.where(tokens.scored & ~jnp.isnan(x), x, -jnp.inf) for x in (plain, weighted))
        return _in_two_stages(*both, Share.of([self.first_share]))


@jax.jit
def _projected_norms(
    values: Annotated[Array, "kv_heads tokens dim"], projection: Annotated[Array, "heads dim width"]
) -> Scores:
    """Returns the L1 norm of each projected value, averaged over its KV head's query heads."""
    by_group = projection.reshape(len(values), -1, *projection.shape[1:])

    def of_token(value: Annotated[Array, "kv_heads dim"]) -> Array:
        projected = jnp.einsum("hd,hgdw->hgw", value, by_group, precision="highest")
        return abs(projected).sum(axis=2).mean(axis=1)

    return lax.map(of_token, values.swapaxes(0, 1), batch_size=_TOKENS_AT_ONCE).T


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, 0, None))
def _in_two_stages(first: ByToken, second: ByToken, share: Share) -> ByToken:
    """Deals out the ``second`` scores again, in the order in which a growing budget takes tokens.

    A larger budget keeps all that a smaller one does, so one order serves them all. That lets
    ``Context.scores`` give this score once, for any budget.
    """
    budgets = jnp.arange(1, len(first) + 1)
    by_first, by_second = jnp.argsort(-first), jnp.argsort(-second)
    second_ranks = jnp.zeros_like(by_second).at[by_second].set(budgets - 1)[by_first]
    # For each budget: how many tokens the first stage takes, and the second stage's last rank.
    taken = share.times(budgets)
    last = jnp.where(taken < budgets, _smallest_after(second_ranks, taken, budgets - taken - 1), -1)
    enters_at = jnp.minimum(
        jnp.searchsorted(taken, budgets), jnp.searchsorted(lax.cummax(last), second_ranks)
    )
    return jnp.zeros_like(second).at[by_first].set(second[by_second][enters_at])


def _smallest_after(numbers: ByToken, starts: Array, nth: Array) -> Array:
    """Returns the ``nth`` smallest of ``numbers[start:]`` for each start, with no square array.

    It finds each answer's bits from the top, as a wavelet matrix does. The numbers are below their
    count.
    """
    size, bits = len(numbers), len(numbers).bit_length()

    def find_bit(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        numbers, ranges, nth, found = state
        is_zero = (numbers >> (bits - 1 - step)) & 1 == 0
        zeros = jnp.cumulative_sum(is_zero, dtype=jnp.int32, include_initial=True)
        # The numbers with a 0 there move to the front, in order, and each range follows its answer.
        if_one = zeros[-1] + jnp.arange(size + 1) - zeros
        numbers = numbers.at[jnp.where(is_zero, zeros[:-1], if_one[:-1])].set(numbers)
        smaller = zeros[ranges[1]] - zeros[ranges[0]]
        is_one = nth >= smaller
        ranges = jnp.where(is_one, if_one[ranges], zeros[ranges])
        return numbers, ranges, nth - is_one * smaller, 2 * found + is_one

    ranges = jnp.stack([starts, jnp.full_like(starts, size)])
    return lax.fori_loop(0, bits, find_bit, (numbers, ranges, nth, jnp.zeros_like(nth)))[3]
