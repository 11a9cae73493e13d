"""Random inputs for attention, drawn on the device."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from experiments.bench_gpu.sizes import PAGE, Batch, Heads
from pallas_kernels import Rows


class Case(NamedTuple):
    layers: list[tuple[Array, Array, Array]]  # Q and the two pools.
    table: Annotated[Array, "seqs pages"]
    rows: Rows


def page_table(batch: Batch) -> tuple[Array, Rows]:
    """Scatters the pages over a pool that they fill."""
    width, common = batch.length // PAGE, batch.shared // PAGE
    ids = np.random.default_rng(0).permutation(common + batch.seqs * (width - common))
    table = np.hstack(
        [np.tile(ids[:common], (batch.seqs, 1)), ids[common:].reshape(batch.seqs, -1)]
    )
    bounds = np.arange(batch.seqs + 1)
    fields = bounds * batch.new, np.full(batch.seqs, batch.length), bounds * width, table.ravel()
    return jnp.int32(table), Rows(*map(jnp.int32, fields))


def draw(heads: Heads, batch: Batch, layers: int = 1) -> Case:
    pages = (batch.shared + batch.seqs * (batch.length - batch.shared)) // PAGE
    pool = (pages, heads.kv, PAGE, heads.dim)
    keys = iter(jax.random.split(jax.random.key(0), 3 * layers))

    def normal(*shape: int) -> Array:
        # Drawn in bfloat16, they would have few distinct values and a mean off zero.
        return jax.random.normal(next(keys), shape).astype(jnp.bfloat16)

    q = (batch.seqs * batch.new, heads.q, heads.dim)
    drawn = [(normal(*q), normal(*pool), normal(*pool)) for _ in range(layers)]
    return Case(drawn, *page_table(batch))
