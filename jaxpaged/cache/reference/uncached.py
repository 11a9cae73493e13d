"""Attention over whole sequences with no pages, which is differentiable. A past may come first."""

from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxpaged.cache.attending import Attending, Options, ScoreInputs
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.past.checks import by_head
from jaxpaged.cache.past.value import Past, joined
from jaxpaged.cache.protocols import KeysValues
from jaxpaged.cache.recurrences import Inputs, Recurrence
from jaxpaged.cache.reference.dense import (
    attention_weights,
    causal_logits,
    prepare,
    rms_norm,
    weighted_values,
)
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.storage import States

CAPTURABLE = "hidden", "queries", "attention"

_QUERIES = 256  # At once, so that no matrix of scores is square in the length.


class Uncached(Attending):
    """Stands in for the cache, for sequences of one ``length`` that are packed end to end."""

    past: Past | None  # It is checked, and comes before each sequence.
    by_layer: dict[int, KeysValues]
    states: States  # After the first sequence.
    scales: dict[int, float]
    captured: dict[str, dict[int, Array]]  # With an entry for each name that is wanted.
    length: int = struct.field(pytree_node=False)

    @classmethod
    def begin(
        cls,
        spec: KVSpec,
        batch: int,
        length: int,
        past: Past | None = None,
        capture: Iterable[str] = (),
    ) -> Self:
        positions = jnp.tile(jnp.arange(length), batch)
        return cls(
            positions=positions if past is None else positions + past.length,
            spec=spec,
            attended=frozenset(),
            past=past,
            by_layer={},
            states={},
            scales={},
            captured={name: {} for name in capture},
            length=length,
        )

    def extended_past(self) -> Past:
        """Returns the past with the tokens of a lone sequence appended, after the last layer."""
        past, positions = self.past, self.positions
        rope_offset = past.rope_offset if past else 0
        new = Past(
            keys={i: x.keys.astype(jnp.float32) for i, x in self.by_layer.items()},
            values={
                i: x.values.astype(jnp.float32)
                for i, x in self.by_layer.items()
                if not self.spec.is_latent
            },
            bias={i: jnp.zeros(x.keys.shape[:2], jnp.float32) for i, x in self.by_layer.items()},
            positions=dict.fromkeys(self.by_layer, positions),
            length=positions[-1] + 1,
            rope_offset=rope_offset,
            rotations=dict.fromkeys(past.rotations if past else (), positions - rope_offset),
            states=self.states,
            layers=self.spec.layers,
        )
        return joined([past, new]) if past else new

    def _attend(
        self, layer: int, q: Array, k: Array | None, v: Array | None, options: Options
    ) -> tuple[Array, Self]:
        scale, norms, _ = options
        spec, by_layer, rotations = self.spec.layers[layer], dict(self.by_layer), self.positions
        if self.past is not None and spec.group == GLOBAL:
            rotations -= self.past.rope_offset
        if k is not None:
            v = k if v is None else v
            keys = prepare(k, norms.k, norms.eps, spec, rotations)
            values = rms_norm(v, norms.eps).astype(v.dtype) if norms.v else v
            by_layer[layer] = KeysValues(keys, values)

        def sequence(q: Array, keys: Array, values: Array) -> tuple[Array, Array | None]:
            @jax.checkpoint
            def attend(query: tuple[Array, Array]) -> tuple[Array, Array | None]:
                return self._attend_one(layer, *query, KeysValues(keys, values), options)

            return lax.map(
                attend, (q, jnp.arange(self.length)), batch_size=min(_QUERIES, self.length)
            )

        q = prepare(q, norms.q, norms.eps, spec, rotations)
        operands = q, *by_layer[self.spec.owner(layer)]
        out, weights = jax.vmap(sequence)(
            *(x.reshape(-1, self.length, *x.shape[1:]) for x in operands)
        )
        kv = self.replace(by_layer=by_layer, scales=self.scales | {layer: scale})
        if weights is not None:
            kv = kv._capture("attention", layer, weights[0].swapaxes(0, 1))
        return out.reshape(q.shape), kv._capture("queries", layer, q)

    def _advance(self, layer: int, name: str, rule: Recurrence, inputs: Inputs) -> tuple[Any, Self]:
        zeros = jnp.zeros_like(self.spec.states[layer][name])
        first = self.past.states[layer][name] if self.past else zeros
        by_sequence = jax.tree.map(lambda x: x.reshape(-1, self.length, *x.shape[1:]), inputs)
        last, out = jax.vmap(lambda own: rule.on_sequence(first, own))(by_sequence)
        states = self.states | {layer: self.states.get(layer, {}) | {name: last[0]}}
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), out), self.replace(states=states)

    def _attend_one(
        self, layer: int, q: Array, nth: Array, own: KeysValues, options: Options
    ) -> tuple[Array, Array | None]:
        """Returns the output of a sequence's ``nth`` query, and its weights if they are wanted."""
        past, owner, group = self.past, self.spec.owner(layer), self.spec.layers[layer].group_spec
        scale, _, sinks = options
        logits = causal_logits(q[None], own.keys, nth[None], scale, group)
        if past is None:
            out = weighted_values(weights := attention_weights(logits, sinks), own.values)
        else:
            # The keys are never joined, which would copy the past for each sequence.
            bias, size = past.bias[owner], len(past.bias[owner])
            if group.name != GLOBAL:
                is_visible = by_head(past.positions[owner], bias) >= group.first_visible(
                    past.length + nth
                )
                bias = jnp.where(is_visible, bias, -jnp.inf)
            grouped = q.reshape(*logits.shape[:2], -1).astype(jnp.float32)
            earlier = jnp.einsum("hgd,shd->hgs", grouped, past.keys[owner], precision="highest")
            earlier = earlier * scale + bias.T[:, None]
            weights = attention_weights(
                jnp.concatenate([earlier[:, :, None], logits], axis=3), sinks
            )
            out = weighted_values(weights[..., :size], past.values_of(owner))
            out += weighted_values(weights[..., size:], own.values)
        out = out.reshape(1, *q.shape).astype(q.dtype)[0]
        return out, weights.reshape(len(q), -1) if "attention" in self.captured else None

    def _take_score_inputs(self, layer: int, inputs: ScoreInputs) -> Self:
        if "hidden" not in self.captured:
            return self
        if inputs.hidden is None:
            raise ValueError(
                f"layer {layer} of the model does not pass hidden, so it cannot be captured: "
                "call kv.attend(..., hidden=...)"
            )
        return self._capture("hidden", layer, inputs.hidden)

    def _capture(self, name: str, layer: int, array: Array) -> Self:
        if name not in self.captured:
            return self
        by_layer = self.captured[name] | {layer: array.astype(jnp.float32)}
        return self.replace(captured=self.captured | {name: by_layer})
