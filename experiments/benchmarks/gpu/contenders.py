"""Our attention and its peers, behind one signature."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from experiments.benchmarks.gpu.cases import Case
from experiments.benchmarks.gpu.sizes import PAGE
from pallas_kernels import Rows, attention
from pallas_kernels.composed.cascade import find_shared
from pallas_kernels.operands import Backend, Mode


class Contender(NamedTuple):
    attend: Callable[[Array, Array, Array, Array, Rows], Array]  # Of Q, K, V, the table and rows.
    arrange: Callable[[Array, Array], Array] = lambda pool, table: pool  # Into its layout, untimed.

    def operands(self, case: Case) -> Case:
        layers = [
            (q, self.arrange(k, case.table), self.arrange(v, case.table)) for q, k, v in case.layers
        ]
        return case._replace(layers=layers)

    def run(self, case: Case) -> list[Array]:
        """As in a model's step, the layers share one launch and one plan."""
        return [self.attend(*layer, case.table, case.rows) for layer in case.layers]


def paged(backend: Backend, cascade: bool = False) -> Contender:
    def attend(q: Array, k: Array, v: Array, table: Array, rows: Rows) -> Array:
        mode: Mode = "decode" if len(q) == len(table) else "mixed"
        shared = find_shared(table, (rows.kv_lens - 1) // PAGE) if cascade else None
        scale = q.shape[2] ** -0.5
        return attention(q, k, v, rows, scale=scale, mode=mode, shared=shared, backend=backend)[0]

    return Contender(attend)


def dense(implementation: Literal["xla", "cudnn"]) -> Contender:
    def attend(q: Array, k: Array, v: Array, table: Array, rows: Rows) -> Array:
        # A decode sees its whole cache and a prefill starts from none, so neither needs a mask.
        batched, causal = q.reshape(len(table), -1, *q.shape[1:]), len(q) > len(table)
        return jax.nn.dot_product_attention(
            batched, k, v, is_causal=causal, implementation=implementation
        ).reshape(q.shape)

    def arrange(pool: Array, table: Array) -> Array:
        return pool[table].swapaxes(2, 3).reshape(len(table), -1, pool.shape[1], pool.shape[3])

    return Contender(attend, arrange)


def jax_paged(interpret: bool) -> Contender:
    def attend(q: Array, k: Array, v: Array, table: Array, rows: Rows) -> Array:
        if len(q) > len(table):
            raise NotImplementedError("it takes one query a sequence")
        # JAX 0.12 no longer has it.
        from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

        width, dim = table.shape[1], q.shape[2]
        # Its default of 8 pages a block would not fit shared memory at these head dims.
        splits, block = min(16, width), min(1024 // dim, 8)
        # Its blocks must divide the table evenly; the lengths mask the spare pages.
        table = jnp.pad(table, ((0, 0), (0, -width % (splits * block))))
        options = {"k_splits": splits, "pages_per_compute_block": block, "interpret": interpret}
        return paged_attention(q * dim**-0.5, k, v, table, rows.kv_lens, **options)

    return Contender(attend, lambda pool, table: pool.swapaxes(0, 1))


def peers(backend: Backend) -> dict[str, Contender]:
    return {
        "dense, XLA": dense("xla"),
        "dense, cuDNN": dense("cudnn"),
        "JAX's paged": jax_paged(interpret=backend == "interpret"),
    }
