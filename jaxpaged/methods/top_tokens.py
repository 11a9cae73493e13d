"""The policy that keeps each head's best tokens."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.compression.tokens import MAX_QUERIES, ReadLog, Reads, Tokens
from jaxpaged.cache.retention.exact import KeepAll, Retention
from jaxpaged.cache.spec import GLOBAL, KVSpec
from jaxpaged.traced import Traced

Score = Callable[[Tokens], Annotated[Array, "kv_heads tokens"]]
ScoreClass = TypeVar("ScoreClass", bound=type)
_DECIDED_BY_FIELDS: set[type] = set()


def decided_by_fields(cls: ScoreClass) -> ScoreClass:
    """Marks a frozen class of scores that read nothing but their fields, and so are traced once."""
    _DECIDED_BY_FIELDS.add(cls)
    return cls


class Rule(struct.PyTreeNode):
    """A ``TopTokens`` for one model, with its score as it was when the rule was made.

    Budgets and the score's arrays are data, so that new ones compile nothing.
    """

    budgets: Annotated[Any, "layers"]  # For the global layers that have pools.
    sure: Annotated[Any, "layers"] | None  # What each head is sure of, if the heads compete.
    # By the padded number of tokens: a function from each such layer's `Tokens` to its scores.
    scorers: dict[int, Traced]
    reads: Reads = struct.field(pytree_node=False)
    rerotate: bool = struct.field(pytree_node=False)


class Serving(struct.PyTreeNode):
    """A ``TopTokens`` as the retention of a ``PagedKV``."""

    rule: Rule
    period: int | None = struct.field(pytree_node=False)
    least_budget: int = struct.field(pytree_node=False)
    most_kept: int = struct.field(pytree_node=False)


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
        if self.interval != "prompt":
            settle("interval", validate.integer('interval, unless it is "prompt",', self.interval))
        settle("head_share", validate.number("head_share", self.head_share, most=1))
        if validate.flag("rerotate", self.rerotate) and self.head_share < 1:
            raise ValueError("rerotate needs one budget for all heads, so head_share must be 1")

    @property
    def period(self) -> int | None:
        """``interval``, if it is a number."""
        return None if self.interval == "prompt" else self.interval

    def rule(self, spec: KVSpec, sizes: Iterable[int] = (256,)) -> Rule:
        """For sequences padded to each of ``sizes``. Refuses a policy that cannot work."""
        budgets, sure = self._budgets(spec)
        trace = _trace_once if type(self.score) in _DECIDED_BY_FIELDS else _trace
        scorers, reads = {}, Reads()
        for size in sizes:
            scorers[size], more = trace(self.score, spec, size)
            reads |= more
        return Rule(budgets, sure if self.head_share < 1 else None, scorers, reads, self.rerotate)

    def most_kept(self, spec: KVSpec) -> int:
        """By one head, which may win all that the others are not sure of."""
        budgets, sure = (x.astype(np.int64) for x in self._budgets(spec))
        heads = np.array([spec.layers[i].kv_heads for i in spec.owners(GLOBAL)])
        return int((budgets + (budgets - sure) * (heads - 1)).max())

    def _budgets(self, spec: KVSpec) -> tuple[np.ndarray, np.ndarray]:
        """Each global pool's, and the part of it that a head is sure of."""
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
        return np.array(budgets, np.int32), sure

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


def _trace(score: Score, spec: KVSpec, size: int) -> tuple[Traced, Reads]:
    """It finds a score's faults before anything is changed, and what the score reads."""
    log, every_layer = ReadLog(), []

    def array(*shape: int, dtype: Any = jnp.float32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    for index in spec.owners(GLOBAL):
        layer = spec.layers[index]
        keys, totals = array(layer.kv_heads, size, layer.head_dim), array(layer.kv_heads, size)
        length, positions = array(dtype=jnp.int32), array(*totals.shape, dtype=jnp.int32)
        queries, scale = array(MAX_QUERIES, layer.q_heads, layer.head_dim), array()
        every_layer.append(
            Tokens(index, length, keys, keys, positions, queries, scale, totals, log)
        )
    return Traced.of(lambda each: [call_score(score, x) for x in each], every_layer), log.reads


_trace_once = functools.lru_cache(maxsize=256)(_trace)
