"""Attention over whole sequences with no cache, which is differentiable."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxpaged.cache.attending import Attending
from jaxpaged.cache.reference.dense import causal_attention, prepare, rms_norm
from jaxpaged.cache.spec import KVSpec
from pallas_kernels import Norms

_QUERIES = 256  # At once, so that no matrix of scores is square in the length.


class Uncached(Attending):
    """Stands in for the cache, for whole sequences of one ``length`` packed end to end."""

    by_layer: dict[int, tuple[Array, Array]]
    length: int = struct.field(pytree_node=False)

    @classmethod
    def begin(cls, spec: KVSpec, batch: int, length: int) -> Self:
        return cls(jnp.tile(jnp.arange(length), batch), spec, frozenset(), {}, length)

    def _attend(
        self, layer: int, q: Array, k: Array | None, v: Array | None, scale: float, norms: Norms
    ) -> tuple[Array, Self]:
        spec = self.spec.layers[layer]
        if k is None:
            assert spec.donor is not None
            keys, values = self.by_layer[spec.donor]
        else:
            v = k if v is None else v
            keys = prepare(k, norms.k, norms.eps, spec, self.positions)
            values = rms_norm(v, norms.eps).astype(v.dtype) if norms.v else v

        def sequence(q: Array, keys: Array, values: Array) -> Array:
            @jax.checkpoint
            def attend(query: tuple[Array, Array]) -> Array:
                q, position = query
                group = spec.group_spec
                return causal_attention(q[None], keys, values, position[None], scale, group)[0]

            return lax.map(
                attend, (q, jnp.arange(self.length)), batch_size=min(_QUERIES, self.length)
            )

        operands = prepare(q, norms.q, norms.eps, spec, self.positions), keys, values
        out = jax.vmap(sequence)(*(x.reshape(-1, self.length, *x.shape[1:]) for x in operands))
        return out.reshape(q.shape), self.replace(by_layer=self.by_layer | {layer: (keys, values)})
