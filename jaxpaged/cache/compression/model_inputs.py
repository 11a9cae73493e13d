"""Finds what a model passes to ``kv.attend`` for scores, without running it."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxpaged.cache.attending import Attending, ScoreInputs
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.recurrences import Inputs, Recurrence

# Returns each global layer's output projection. As a `Partial`, it passes through `jit`.
Projections = Callable[[], dict[int, Array]]


class _Collector(Attending):
    """Stands in for the cache. Under ``jit`` nothing is computed but what is collected."""

    found: dict[int, Array]
    name: str = struct.field(pytree_node=False)

    def _attend(self, layer: int, q: Array, *_: Any) -> tuple[Array, Self]:  # type: ignore[override]
        return q, self

    def _advance(self, layer: int, name: str, rule: Recurrence, inputs: Inputs) -> tuple[Any, Self]:
        return rule.on_sequence(jnp.zeros_like(self.spec.states[layer][name]), inputs)[1], self

    def _take_score_inputs(self, layer: int, inputs: ScoreInputs) -> Self:
        if layer not in self.spec.owners(GLOBAL):
            return self
        return self.replace(found=self.found | {layer: inputs.get(self.name, layer, self.spec)})


def collect(model: Any, name: str) -> dict[int, Array]:
    """Returns one of the ``ScoreInputs`` of each global layer that has a pool, for one token."""
    token = jnp.zeros(1, jnp.int32)
    return model(token, _Collector(token, model.kv_spec, frozenset(), {}, name))[1].found


def projections_of(model: Any) -> Projections:
    return jax.tree_util.Partial(_projections, model)


def width_of(name: str, collected: Iterable[Any]) -> int:
    """Returns the last axis of what ``collect`` gave, which must be one for all layers."""
    if len(widths := {x.shape[-1] for x in collected}) != 1:
        raise ValueError(f"the model's layers must pass {name} of one width: got {sorted(widths)}")
    return widths.pop()


def _projections(model: Any) -> dict[int, Array]:
    return collect(model, "output_projection")
