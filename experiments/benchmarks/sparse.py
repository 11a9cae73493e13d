"""Quest's decode attention against dense attention, through the pools of all SmolLM2's layers."""

import argparse
import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxpaged as jp
from experiments.timing import compare, report, timed
from jaxpaged.cache import sparse
from jaxpaged.cache.pools.floats import FloatFormat
from jaxpaged.cache.protocols import KeysValues
from pallas_kernels import Rows, attention
from pallas_kernels.operands import Backend
from pallas_kernels.ragged import NOWHERE

LAYERS, HEADS, KV_HEADS, DIM, PAGE_SIZE = 30, 9, 3, 64, 16
STEPS = 10  # In each timed round.
Pools = list[tuple[Array, Array]]


def race(sequences: int, tokens: int, pages: int, backend: Backend) -> None:
    """Each sequence lies on scattered pages, and lists twice as many entries as it uses."""
    rng, used = np.random.default_rng(0), -(-tokens // PAGE_SIZE)
    listed = np.full((sequences, 2 * used), NOWHERE)
    listed[:, :used] = rng.permutation(sequences * used).reshape(sequences, used)
    each = np.arange(sequences + 1)
    rows = Rows(
        *map(jnp.int32, (each, np.full(sequences, tokens), each * 2 * used, listed.ravel()))
    )
    newest = jnp.int32(listed[:, used - 1])  # As if every step filled a page of every sequence.
    pool = rng.standard_normal((sequences * used, KV_HEADS, PAGE_SIZE, DIM), np.float32)
    pools = [(jnp.roll(pool, i, axis=0), jnp.roll(pool, -i - 1, axis=0)) for i in range(LAYERS)]
    everything = jnp.arange(len(pool))
    pools, quest = [KeysValues(*x) for x in pools], (jp.Quest(pages), FloatFormat(pool.dtype))
    update = functools.partial(sparse.update_summaries, *quest)
    bounds = [
        update(sparse.empty_summaries(*quest, len(pool), x), x, None, everything) for x in pools
    ]
    # Each step has queries of its own, so that its pages are not the last step's, still in cache.
    queries = list(jnp.asarray(rng.standard_normal((STEPS, sequences, HEADS, DIM), np.float32)))

    # A layer's queries follow from the last one's output, so that no two run at once. Steps are
    # dispatched ahead, as the engine's are, and each waits for the one before in the same way.
    @jax.jit
    def dense_step(q: Array, last: Array, pools: Pools, rows: Rows) -> Array:
        q += last / LAYERS
        for pool in pools:
            q += attention(q, *pool, rows, scale=DIM**-0.5, mode="decode", backend=backend)[0]
        return q

    @functools.partial(jax.jit, donate_argnames="bounds")
    def sparse_step(
        q: Array, last: Array, pools: Pools, rows: Rows, bounds: list, filled: Array
    ) -> tuple[Array, list]:
        read = functools.partial(sparse.attend, *quest, scale=DIM**-0.5)
        q, updated = q + last / LAYERS, []
        for pool, old in zip(pools, bounds, strict=True):
            updated.append(update(old, pool, None, filled))
            q += read(q, q, pool, updated[-1], rows, None, mode="decode", backend=backend)[0]
        return q, updated

    def run_dense() -> None:
        last = queries[-1]
        for q in queries:
            last = dense_step(q, last, pools, rows)
        last.block_until_ready()

    def run_sparse() -> None:
        last = queries[-1]
        for q in queries:
            last, bounds[:] = sparse_step(q, last, pools, rows, bounds, newest)
        last.block_until_ready()

    seconds = compare(rounds=7, dense=timed(run_dense), sparse=timed(run_sparse))
    each_layer = (
        f"{name} {statistics.median(taken) / STEPS / LAYERS * 1e6:.0f} µs"
        for name, taken in seconds.items()
    )
    report(f"{sequences} x {tokens} tokens, {', '.join(each_layer)} a layer", *seconds.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--pages", type=int, default=64)
    parser.add_argument("--backend", choices=["native", "xla"], default="native")
    args = parser.parse_args()
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, backend {args.backend}")
    for sequences in args.sequences:
        race(sequences, args.tokens, args.pages, args.backend)
