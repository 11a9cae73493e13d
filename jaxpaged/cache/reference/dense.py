"""The contiguous twin of the paged cache. An oracle, since they share no kernel or table."""

from typing import Annotated, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpaged import validate
from jaxpaged.cache.attending import Attending
from jaxpaged.cache.pools import KvDtype, resolve_format
from jaxpaged.cache.protocols import GroupSpec, PoolFormat
from jaxpaged.cache.ragged import locate
from jaxpaged.cache.spec import KVSpec, LayerSpec
from jaxpaged.cache.status import Status, check_slots, refuse, rowwise
from jaxpaged.cache.table.inspection import describe_lengths
from jaxpaged.device.dtypes import resolve_dtype
from jaxpaged.device.forks import check_not_forked
from pallas_kernels import Norms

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
        pool_format = resolve_format(dtype if kv_dtype is None else kv_dtype)
        owners = {i: x for i, x in enumerate(spec.layers) if x.donor is None}
        keys, values = (
            {
                i: jnp.zeros((*shape, x.kv_heads, x.head_dim), pool_format.dtype)
                for i, x in owners.items()
            }
            for _ in range(2)
        )
        return cls(jnp.zeros(max_seqs, jnp.int32), keys, values, spec, max_len, pool_format)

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
        into = jnp.where(status == Status.OK, slots, len(self.lengths))
        return self.replace(lengths=self.lengths.at[into].set(lengths, mode="drop")), status


class DenseStep(Attending):
    kv: DenseKV
    slots: Array
    counts: Array
    status: Array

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
        return cls(positions, kv.spec, frozenset(), kv, slots, counts, status)

    def _attend(
        self, layer: int, q: Array, k: Array | None, v: Array | None, scale: float, norms: Norms
    ) -> tuple[Array, Self]:
        kv, spec = self.kv, self.spec.layers[layer]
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
            result = causal_attention(q, keys, values, self.positions, scale, spec.group_spec)
            return jnp.where((live & (row == index))[:, None, None], result, out)

        return lax.fori_loop(0, len(self.slots), attend_row, jnp.zeros_like(q)), self.replace(kv=kv)

    def finish(self, overflowed: Array | bool = False) -> tuple[DenseKV, Array]:
        lengths = self.kv.lengths.at[self.slots].add(-self.counts * overflowed, mode="drop")
        return self.kv.replace(lengths=lengths), refuse(self.status, overflowed, Status.NOT_FINITE)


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
    q: Array, keys: Array, values: Array, positions: Array, scale: float, group: GroupSpec
) -> Array:
    """Attends from ``positions`` to one sequence's keys and values ``[length, kv_heads, dim]``."""
    weights = jax.nn.softmax(causal_logits(q, keys, positions, scale, group))
    return weighted_values(weights, values).reshape(q.shape).astype(q.dtype)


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
