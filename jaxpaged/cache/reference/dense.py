"""The contiguous twin of the paged cache. An oracle, since they share no kernel or table."""

from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpaged import validate
from jaxpaged.cache.attending import Attending, Options
from jaxpaged.cache.config import format_for
from jaxpaged.cache.layer_specs import LayerSpec
from jaxpaged.cache.pools import KvDtype
from jaxpaged.cache.protocols import GroupSpec, PoolFormat
from jaxpaged.cache.ragged import locate
from jaxpaged.cache.recurrences import Inputs, Recurrence
from jaxpaged.cache.spec import KVSpec
from jaxpaged.cache.status import Status, check_slots, refuse, rowwise
from jaxpaged.cache.storage import States
from jaxpaged.cache.table.inspection import describe_lengths
from jaxpaged.device.dtypes import resolve_dtype
from jaxpaged.device.forks import check_not_forked

Layers = dict[int, Annotated[Array, "max_seqs max_len kv_heads dim"]]


class DenseKV(struct.PyTreeNode):
    """A contiguous cache, which ``step`` takes in place of a ``PagedKV``, to check results against.

    It holds ``max_len`` positions for every sequence and layer, whether they are used or not.

    Attributes:
        lengths: ``[max_seqs]``, the length of the sequence in each slot.
    """

    lengths: Annotated[Array, "max_seqs"]
    keys: Layers
    values: Layers
    states: States
    spec: KVSpec = struct.field(pytree_node=False)
    max_len: int = struct.field(pytree_node=False)
    pool_format: PoolFormat = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        spec: KVSpec,
        *,
        max_seqs: int,
        max_len: int,
        kv_dtype: KvDtype | None = None,
        dtype: KvDtype | None = None,
    ) -> "DenseKV":
        """Returns an empty cache. It rounds as ``PagedKV.create``'s would, but stores floats."""
        check_not_forked()
        shape = validate.integer("max_seqs", max_seqs), validate.integer("max_len", max_len)
        dtype = resolve_dtype(None) if dtype is None else dtype
        pool_format = format_for(spec, dtype if kv_dtype is None else kv_dtype)
        owners = {i: x for i, x in enumerate(spec.layers) if x.has_pages}
        keys, values = (
            {
                i: jnp.zeros((*shape, x.kv_heads, x.head_dim), pool_format.dtype)
                for i, x in owners.items()
            }
            for _ in range(2)
        )
        states = jax.tree.map(lambda x: jnp.zeros((max_seqs, *x.shape), x.dtype), spec.states)
        return cls(jnp.zeros(max_seqs, jnp.int32), keys, values, states, spec, max_len, pool_format)

    def fork(self, source: ArrayLike, destination: ArrayLike) -> tuple["DenseKV", Array]:
        """Copies each source slot into its destination. Returns the next cache and statuses."""
        return rowwise(self._fork, source=source, destination=destination)

    def truncate(self, slot: ArrayLike, length: ArrayLike) -> tuple["DenseKV", Array]:
        """Keeps each slot's first ``length`` tokens. Returns the next cache and statuses."""
        return rowwise(self._truncate, slot=slot, length=length)

    def free(self, slot: ArrayLike) -> "DenseKV":
        """Empties each slot, and returns the next cache."""
        return self.truncate(validate.slots(slot, len(self.lengths)), 0)[0]

    def __repr__(self) -> str:
        return f"DenseKV({describe_lengths(self.lengths)}, max_len={self.max_len})"

    @jax.jit
    def _fork(self, sources: Array, destinations: Array) -> tuple["DenseKV", Array]:
        slots = len(self.lengths)
        status = check_slots(destinations, slots)
        status = refuse(status, (sources < 0) | (sources >= slots), Status.BAD_BATCH)
        into = jnp.where(status == Status.OK, destinations, slots)
        return jax.tree.map(lambda x: x.at[into].set(x[sources], mode="drop"), self), status

    @jax.jit
    def _truncate(self, slots: Array, lengths: Array) -> tuple["DenseKV", Array]:
        status = check_slots(slots, len(self.lengths))
        status = refuse(status, (lengths < 0) | (lengths > self.lengths[slots]), Status.BAD_BATCH)
        goes_back = (lengths > 0) & (lengths < self.lengths[slots])
        status = refuse(status, goes_back & bool(self.states), Status.NOT_RESIDENT)
        into = jnp.where(status == Status.OK, slots, len(self.lengths))
        return self.replace(lengths=self.lengths.at[into].set(lengths, mode="drop")), status


class DenseStep(Attending):
    kv: DenseKV
    slots: Array
    counts: Array
    status: Array
    next_states: States  # Each row's, which are stored once it has succeeded.

    @classmethod
    def begin(cls, kv: DenseKV, slots: Array, counts: Array, status: Array, tokens: int) -> Self:
        before = kv.lengths[slots]
        status = refuse(status, counts > kv.max_len - before, Status.ROW_FULL)
        status = refuse(status, counts > kv.spec.max_positions - before, Status.BAD_BATCH)
        counts *= status == Status.OK
        slots = jnp.where(counts > 0, slots, len(kv.lengths))
        row, nth, live = locate(counts, tokens)
        positions = jnp.where(live, before[row] + nth, 0)
        kv = kv.replace(lengths=kv.lengths.at[slots].add(counts, mode="drop"))
        return cls(positions, kv.spec, frozenset(), kv, slots, counts, status, {})

    def _attend(
        self, layer: int, q: Array, k: Array | None, v: Array | None, options: Options
    ) -> tuple[Array, Self]:
        kv, spec, norms = self.kv, self.spec.layers[layer], options.norms
        row, _, live = locate(self.counts, len(q))
        q = prepare(q, norms.q, norms.eps, spec, self.positions)
        if k is not None:
            place = jnp.where(live, self.slots[row], len(kv.lengths)), self.positions

            def write(layers: Layers, new: Array) -> Layers:
                return layers | {layer: layers[layer].at[place].set(new, mode="drop")}

            v = k if v is None else v
            k = prepare(k, norms.k, norms.eps, spec, self.positions)
            v = rms_norm(v, norms.eps) if norms.v else v
            stored = kv.pool_format.encode(k.astype(jnp.float32), v.astype(jnp.float32))
            k, v = kv.pool_format.decode(stored)
            kv = kv.replace(keys=write(kv.keys, k), values=write(kv.values, v))
        owner = layer if spec.donor is None else spec.donor

        def attend_row(index: Array, out: Array) -> Array:
            keys, values = (x[owner][self.slots[index]] for x in (kv.keys, kv.values))
            # Past its length, a refused row may have left a NaN, which no weight of zero hides.
            is_held = jnp.arange(len(values)) < kv.lengths[self.slots[index]]
            values = jnp.where(is_held[:, None, None], values, 0)
            result = causal_attention(
                q, keys, values, self.positions, options.scale, spec.group_spec, options.sinks
            )
            return jnp.where((live & (row == index))[:, None, None], result, out)

        return lax.fori_loop(0, len(self.slots), attend_row, jnp.zeros_like(q)), self.replace(kv=kv)

    def _advance(self, layer: int, name: str, rule: Recurrence, inputs: Inputs) -> tuple[Any, Self]:
        row, _, live = locate(self.counts, len(self.positions))

        def one_token(states: Array, token: Any) -> tuple[Array, Any]:
            own, position, is_live, given = token
            state, out = rule.update(jnp.where(position > 0, states[own], 0), *given)
            return states.at[own].set(jnp.where(is_live, state, states[own])), out

        earlier = self.kv.states[layer][name][self.slots]
        states, out = lax.scan(one_token, earlier, (row, self.positions, live, inputs))
        by_name = self.next_states.get(layer, {}) | {name: states}
        return out, self.replace(next_states=self.next_states | {layer: by_name})

    def finish(self, overflowed: Array | bool = False) -> tuple[DenseKV, Array]:
        lengths = self.kv.lengths.at[self.slots].add(-self.counts * overflowed, mode="drop")
        into = jnp.where(overflowed, len(lengths), self.slots)
        states = jax.tree.map(
            lambda x, new: x.at[into].set(new, mode="drop"), self.kv.states, self.next_states
        )
        status = refuse(self.status, overflowed, Status.NOT_FINITE)
        return self.kv.replace(lengths=lengths, states=states), status


def rms_norm(x: Array, eps: float) -> Array:
    x = x.astype(jnp.float32)
    return x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + eps)


def prepare(x: Array, weight: Array | None, eps: float, spec: LayerSpec, positions: Array) -> Array:
    """Norms and rotates queries or keys ``[tokens, heads, dim]``."""
    y = x.astype(jnp.float32) if weight is None else rms_norm(x, eps) * weight
    if spec.rope is not None:
        rotated, half = len(spec.rope.frequencies), spec.head_dim // 2
        angles = positions[:, None, None] * np.array(spec.rope.frequencies, np.float32)
        cos, sin = jnp.cos(angles) * spec.rope.magnitude, jnp.sin(angles) * spec.rope.magnitude
        a, b = y[..., :rotated], y[..., half : half + rotated]
        parts = a * cos - b * sin, y[..., rotated:half], b * cos + a * sin, y[..., half + rotated :]
        y = jnp.concatenate(parts, axis=-1)
    return y.astype(x.dtype)


def causal_attention(
    q: Array,
    keys: Array,
    values: Array,
    positions: Array,
    scale: float,
    group: GroupSpec,
    sinks: Array | None = None,
) -> Array:
    """Attends from ``positions`` to one sequence's keys and values ``[length, kv_heads, dim]``."""
    weights = attention_weights(causal_logits(q, keys, positions, scale, group), sinks)
    return weighted_values(weights, values).reshape(q.shape).astype(q.dtype)


def attention_weights(
    logits: Annotated[Array, "kv_heads group queries length"], sinks: Array | None
) -> Array:
    """Returns the softmax. Each head's sink, if it has one, counts as one more key."""
    if sinks is None:
        return jax.nn.softmax(logits)
    column = jnp.broadcast_to(sinks.reshape(*logits.shape[:2], 1, 1), (*logits.shape[:3], 1))
    return jax.nn.softmax(jnp.concatenate([logits, column], axis=3))[..., :-1]


def causal_logits(
    q: Array, keys: Array, positions: Array, scale: float, group: GroupSpec
) -> Annotated[Array, "kv_heads group queries length"]:
    query, key = positions[:, None], jnp.arange(len(keys))
    visible = (key <= query) & (key >= group.first_visible(query))
    grouped = q.reshape(len(q), keys.shape[1], -1, q.shape[2]).astype(jnp.float32)
    scores = jnp.einsum("thgd,shd->hgts", grouped, keys.astype(jnp.float32), precision="highest")
    return jnp.where(visible, scores * scale, -jnp.inf)


def weighted_values(
    weights: Annotated[Array, "kv_heads group queries length"], values: Array
) -> Annotated[Array, "queries kv_heads group dim"]:
    return jnp.einsum("hgts,shd->thgd", weights, values.astype(jnp.float32), precision="highest")
