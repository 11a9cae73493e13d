"""The policy that keeps each head's best tokens."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.policies.retention import KeepAll, Retention
from jaxpaged.cache.policies.tokens import MAX_QUERIES, ReadLog, Reads, Tokens
from jaxpaged.cache.spec import GLOBAL, KVSpec

Score = Callable[[Tokens], Annotated[Array, "kv_heads tokens"]]
_REHEARSED_TOKENS = 256


class Rule(struct.PyTreeNode):
    """A ``TopTokens`` for one model. Budgets are data, so that a new one compiles nothing."""

    budgets: Annotated[Any, "layers"]  # For the global layers that have pools.
    sure: Annotated[Any, "layers"] | None  # What each head is sure of, if the heads compete.
    score: Score = struct.field(pytree_node=False)
    reads: Reads = struct.field(pytree_node=False)
    rerotate: bool = struct.field(pytree_node=False)


@dataclasses.dataclass(frozen=True)
class TopTokens:
    """Keeps, in each KV head of each global layer, the ``budget`` tokens that score highest.

    A tie goes to the older token, and a NaN ranks last. See docs/compression.md.
    """

    budget: int | Sequence[int]
    score: Score
    interval: int | Literal["prompt"] = "prompt"
    head_share: float = 1.0
    rerotate: bool = False

    def __post_init__(self) -> None:
        settle = functools.partial(object.__setattr__, self)
        if isinstance(self.budget, list | tuple | range) or np.ndim(self.budget):
            each: Any = self.budget
            settle("budget", tuple(validate.integer("each budget", x, least=0) for x in each))
        else:
            settle("budget", self._checked_budget("budget", self.budget))
        if isinstance(self.score, type) or not callable(self.score):
            raise TypeError(
                f"score must be a function of Tokens, such as scores.SnapKV(), not {self.score!r}"
            )
        if not isinstance(self.score, Hashable):
            raise TypeError(
                f"{type(self.score).__name__} needs a hash: use @dataclass(frozen=True)"
            )
        if self.interval != "prompt":
            settle("interval", validate.integer('interval, unless it is "prompt",', self.interval))
        settle("head_share", validate.number("head_share", self.head_share, most=1))
        if validate.flag("rerotate", self.rerotate) and self.head_share < 1:
            raise ValueError("rerotate needs one budget for all heads, so head_share must be 1")

    @property
    def period(self) -> int | None:
        """``interval``, if it is a number."""
        return None if self.interval == "prompt" else self.interval

    def rule(self, spec: KVSpec) -> Rule:
        """Refuses a policy that cannot work on this model."""
        layers = spec.owners(GLOBAL)
        if not layers:
            raise ValueError("TopTokens acts on global layers, and all of this model's are sliding")
        if isinstance(self.budget, int):
            budgets = [self.budget] * len(layers)
        elif len(self.budget) == len(spec.layers):
            budgets = [self._checked_budget(f"budget[{i}]", self.budget[i]) for i in layers]
        else:
            raise ValueError(
                f"budget lists {len(self.budget):,} counts, but the model has "
                f"{len(spec.layers):,} layers: give one for each, or one for all"
            )
        if self.rerotate and len(set(budgets)) > 1:
            raise ValueError("rerotate needs one budget for all layers")
        if self.rerotate and (fixed := [i for i in layers if spec.layers[i].rope is None]):
            raise ValueError(f"rerotate cannot move the keys of layers {fixed}, which have no RoPE")
        sure = np.array([int(x * self.head_share) for x in budgets], np.int32)
        return Rule(
            np.array(budgets, np.int32),
            sure if self.head_share < 1 else None,
            self.score,
            _rehearse(self.score, spec),
            self.rerotate,
        )

    def most_kept(self, spec: KVSpec) -> int:
        """By one head, which may win all that the others are not sure of."""
        rule, heads = self.rule(spec), [spec.layers[i].kv_heads for i in spec.owners(GLOBAL)]
        budgets = rule.budgets.astype(np.int64)
        at_stake = 0 if rule.sure is None else budgets - rule.sure
        return int((budgets + at_stake * (np.array(heads) - 1)).max())

    def _checked_budget(self, name: str, budget: Any) -> int:
        budget = validate.integer(name, budget)
        if budget < (least := getattr(self.score, "always_keeps", 0)):
            raise ValueError(f"{name} is {budget}, but {self.score} always keeps {least} tokens")
        return budget


@dataclasses.dataclass(frozen=True)
class Compressed(KeepAll):
    """The global group under a ``TopTokens``: no page is released, but compression bounds it."""

    top_tokens: TopTokens
    most_kept: int

    def max_pages(self, window: int | None, page_size: int) -> int | None:
        if (period := self.top_tokens.period) is None:
            return None
        return -(-(self.most_kept + period) // page_size) + 1


def top_tokens_in(policies: Mapping[str, Retention]) -> TopTokens | None:
    policy = policies.get(GLOBAL)
    return policy.top_tokens if isinstance(policy, Compressed) else None


def call_score(score: Score, tokens: Tokens) -> Annotated[Array, "kv_heads tokens"]:
    scores: Any = score(tokens)
    if (shape := getattr(scores, "shape", None)) != tokens.positions.shape:
        got = type(scores).__name__ if shape is None else shape
        raise ValueError(
            f"a score must return an array [kv_heads, tokens], here {tokens.positions.shape}: "
            f"got {got} for layer {tokens.layer}"
        )
    return jnp.asarray(scores, jnp.float32)


@functools.lru_cache(maxsize=256)
def _rehearse(score: Score, spec: KVSpec) -> Reads:
    """Traces a score, to find its faults before anything is changed, and what it reads."""
    log = ReadLog()

    def on_every_layer() -> None:
        for index in spec.owners(GLOBAL):
            layer = spec.layers[index]
            keys = jnp.zeros((layer.kv_heads, _REHEARSED_TOKENS, layer.head_dim))
            queries = jnp.zeros((MAX_QUERIES, layer.q_heads, layer.head_dim))
            totals, length = keys[..., 0], jnp.zeros((), jnp.int32)
            positions, scale = totals.astype(jnp.int32), jnp.ones(())
            tokens = Tokens(index, length, keys, keys, positions, queries, scale, totals, log)
            call_score(score, tokens)

    jax.eval_shape(on_every_layer)
    return log.reads
