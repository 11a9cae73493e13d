"""Random inputs for attention and matmuls, drawn on the device."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from experiments.benchmarks.gpu.sizes import PAGE, Batch, Heads
from pallas_kernels import Rows
from pallas_kernels.formats.blocks import WORD, BlockType, Matrix, Quantised

# By the place of its word, each factor that gives random codes a deviation near 0.02.
_FACTORS = {
    BlockType.Q8_0: {0: 2.7e-4},
    BlockType.Q6_K: {104: 1.5e-5},
    BlockType.Q4_K: {0: 8e-5, 1: 6e-4},
    BlockType.IQ4_NL: {0: 3e-4},
}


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


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_matrix(seed: int, shape: tuple[int, ...], kind: BlockType | None = None) -> Matrix:
    """In blocks of that type, or else in bfloat16."""
    key = jax.random.key(seed)
    if kind is None:
        return (0.02 * jax.random.normal(key, shape)).astype(jnp.bfloat16)
    words = jax.random.bits(key, kind.words_shape(shape), jnp.uint16)
    for place, factor in _FACTORS[kind].items():
        bits = np.array(factor, WORD).view(np.uint16)
        words = jnp.where(jnp.arange(words.shape[-1]) == place, bits, words)
    return Quantised(words.view(WORD), kind)
