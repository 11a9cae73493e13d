"""One sequence's cache as plain arrays."""

from collections.abc import Iterable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.compression.rotation import frequencies_of, turn
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.layer_specs import LayerSpec
from jaxpaged.cache.past.checks import check_past
from jaxpaged.cache.spec import KVSpec

Positions = Annotated[Array, "tokens | tokens kv_heads"]


class Past(struct.PyTreeNode):
    """One sequence's cache as a pytree of arrays, to change with ``replace``, train and serve.

    Get one from ``ctx.past()`` or ``forward``. Each dict has an entry for every layer that has keys
    of its own, so a KV-sharing layer has none. Layers may differ in their number of tokens.

    Attributes:
        keys: Float32 ``[tokens, kv_heads, dim]``, normed and rotated.
        values: Float32 ``[tokens, kv_heads, dim]``. A latent layer has none but its keys.
        bias: Float32 ``[tokens, kv_heads]``, which is added to each key's attention logit. It is
            ``-inf`` in an empty slot.
        positions: Where each token stood, ``[tokens]`` or ``[tokens, kv_heads]``, and -1 in an
            empty slot. They decide what a sliding window sees, and how scores order the tokens.
        length: The position of the next token.
        rope_offset: After ``rerotate``, how far the global layers' RoPE lags behind ``length``.
        rotations: After ``rerotate``, the position that each global key is rotated to.
        states: For each recurrent layer, the float32 arrays of its state at ``length``, by name.
        layers: The model's ``kv_spec.layers``. It is static, and only ``concat`` needs it.
    """

    keys: dict[int, Annotated[Array, "tokens kv_heads dim"]]
    values: dict[int, Annotated[Array, "tokens kv_heads dim"]]
    bias: dict[int, Annotated[Array, "tokens kv_heads"]]
    positions: dict[int, Positions]
    length: Annotated[Array | int, ""]
    rope_offset: Annotated[Array | int, ""] = 0
    rotations: dict[int, Positions] = struct.field(default_factory=dict)
    layers: tuple[LayerSpec, ...] | None = struct.field(pytree_node=False, default=None)
    states: dict[int, dict[str, Array]] = struct.field(default_factory=dict)

    def values_of(self, layer: int) -> Annotated[Array, "tokens kv_heads dim"]:
        """Returns what a layer's attention weighs: its values, or a latent layer's keys."""
        return self.values.get(layer, self.keys[layer])

    @classmethod
    def concat(cls, pasts: Iterable["Past"]) -> "Past":
        """Returns the pasts one after another, each with its keys rotated to its new positions.

        The model does not run, so no part has attended to those before it. It is differentiable.
        """
        if isinstance(pasts, Past):
            raise TypeError("concat takes a list of pasts, not one Past")
        parts = [validate.instance("each of the pasts", x, Past, "a jp.Past") for x in pasts]
        if not parts:
            raise ValueError("concat needs at least one past")
        if (layers := next((x.layers for x in parts if x.layers), None)) is None:
            raise ValueError(
                "concat needs the model's RoPE, which none of these pasts has: "
                "make them with layers=model.kv_spec.layers"
            )
        parts = [check_past(x, layers, f"pasts[{nth}]") for nth, x in enumerate(parts)]
        if len(parts) > 1 and parts[0].states:
            raise ValueError(
                f"concat cannot join the states of recurrent layers {sorted(parts[0].states)}, "
                "since each depends on all that came before it: run the later text after the past"
            )
        rotated = {layer for part in parts for layer in part.rotations}
        length, rope_offset, moved = 0, 0, []
        for part in parts:
            rotations = {i: part.rotations.get(i, part.positions[i]) for i in rotated}
            moved.append(_moved(part.replace(rotations=rotations), length, rope_offset))
            length, rope_offset = length + part.length, rope_offset + part.rope_offset
        return joined(moved).replace(length=length, rope_offset=rope_offset)

    def __repr__(self) -> str:
        try:
            most = max((len(x) for x in self.keys.values()), default=0)
        except (AttributeError, TypeError, ValueError):  # `tree.map` can put anything in it.
            return "Past(abstract)"
        states = f", {len(self.states)} recurrent states" if self.states else ""
        return (
            f"Past({len(self.keys)} layers of up to {most:,} tokens{states}, length={self.length})"
        )


def checked_past(past: Any, spec: KVSpec) -> Past:
    """Returns a user's past in float32 and int32. Raises unless it suits the model."""
    validate.instance("past", past, Past, "a jp.Past, such as from ctx.past()")
    return check_past(past, spec.layers)


def joined(parts: list[Past]) -> Past:
    """Returns the last of some checked pasts, with the slots of all of them as they are."""

    def join(*arrays: Array) -> Array:
        # Positions that all heads share may meet positions by head.
        widest = max(arrays, key=jnp.ndim)
        alike = [jnp.expand_dims(x, range(x.ndim, widest.ndim)) for x in arrays]
        return jnp.concatenate([jnp.broadcast_to(x, (len(x), *widest.shape[1:])) for x in alike])

    fields: dict[str, Any] = {
        name: jax.tree.map(join, *(getattr(x, name) for x in parts))
        for name in ("keys", "values", "bias", "positions", "rotations")
    }
    return parts[-1].replace(**fields)


def _moved(past: Past, start: Any, rope_offset: Any) -> Past:
    """Returns a past that begins at position ``start``, where RoPE lags by ``rope_offset``."""
    assert past.layers is not None
    keys, positions, rotations = {}, {}, {}
    for index, own in past.positions.items():
        layer = past.layers[index]
        turns = start - rope_offset if layer.group == GLOBAL else start
        keys[index] = _turn(past.keys[index], turns, frequencies_of(layer.rope, layer.head_dim))
        positions[index] = _later(own, start)
        if index in past.rotations:
            rotations[index] = _later(past.rotations[index], turns)
    return past.replace(keys=keys, positions=positions, rotations=rotations)


_turn = jax.jit(turn)


@jax.jit
def _later(positions: Array, by: Array) -> Array:
    return jnp.where(positions >= 0, positions + by, -1)
