"""A model of any layers, which look their queries, keys and values up by token.

No layer feeds the next, so the rounding of a narrow pool does not grow, and it compiles quickly.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxpaged as jp

DIM = 64
TOKENS = np.random.default_rng(0).permutation(256).tolist()  # No two keys are alike.


def layer(kv_heads, **options):
    rope = jp.Rope(tuple(100.0 ** -np.linspace(0, 1, DIM // 2)))
    return jp.LayerSpec(4, kv_heads, DIM, rope=rope, **options)


class Lookup(nnx.Module):
    def __init__(self, *layers, max_positions=256):
        normal = np.random.default_rng(0).standard_normal
        self.kv_spec = jp.KVSpec(layers, vocab_size=256, max_positions=max_positions)
        table = normal((len(layers), 3, 256, 4, DIM)).astype(jnp.bfloat16)
        self.table = nnx.Param(jnp.asarray(table, jnp.float32))
        self.head = nnx.Param(jnp.asarray(normal((len(layers) * 4 * DIM, 256)) / 8, jnp.float32))

    def __call__(self, tokens, kv):
        outputs = []
        for index, spec in enumerate(self.kv_spec.layers):
            q, k, v = self.table[...][index][:, tokens]
            own = (k[:, : spec.kv_heads], v[:, : spec.kv_heads]) if spec.donor is None else ()
            out, kv = kv.attend(index, q, *own)
            outputs.append(out.reshape(len(tokens), -1).astype(jnp.float32))
        return jnp.concatenate(outputs, axis=1), kv

    def logits(self, hidden):
        return jnp.dot(hidden, self.head[...], precision="highest")
