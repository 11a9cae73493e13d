"""Combines the splits of decode by their log-sum-exps, in one launch."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.mosaic import ops, softmax
from pallas_kernels.mosaic.ops import Ref
from pallas_kernels.target import Target

_COLUMNS = 128  # Per thread block, so that the splits of one long row are merged by many.
_BATCH = 16  # Splits whose loads are in flight together.


def merge(
    target: Target, out: Array, lse: Array, first: Array, count: Array, most: int, dtype: DTypeLike
) -> tuple[Array, Array]:
    """Combines the ``count[i] <= most`` splits from ``first[i]`` into result ``i``.

    ``out`` is [splits, heads, dim] and ``lse`` is [splits, heads]. No split gives 0 and -inf.
    """
    _, q_heads, dim = out.shape
    heads = next(size for size in (4, 3, 2, 1) if q_heads % size == 0)
    width = min(dim, _COLUMNS)
    # Four heads go one to a warp. Of fewer, every warp holds them all, which takes more registers.
    batch = min(most, _BATCH if heads == 4 else _BATCH // heads)
    return ops.launch(
        target,
        functools.partial(_kernel, heads, width, batch),
        out,
        lse,
        first,
        count,
        grid={"strip": dim // width, "heads": q_heads // heads, "result": len(first)},
        kernel_name="paged_merge",
        out_type=(
            jax.ShapeDtypeStruct((len(first), q_heads, dim), dtype),
            jax.ShapeDtypeStruct((len(first), q_heads), jnp.float32),
        ),
    )


def _kernel(
    heads: int,
    width: int,
    batch: int,
    split_out: Ref,
    split_lse: Ref,
    firsts: Ref,
    counts: Ref,
    out_ref: Ref,
    lse_ref: Ref,
) -> None:
    result, strip = lax.axis_index("result"), lax.axis_index("strip")
    own, columns = pl.ds(lax.axis_index("heads") * heads, heads), pl.ds(strip * width, width)
    first, count = firsts[result], counts[result]
    layout = ops.head_layout(heads, width)

    def fold(step: Array, state: softmax.State) -> softmax.State:
        outs, scores = [], []
        for nth in (step * batch + i for i in range(batch)):
            split = first + jnp.minimum(nth, count - 1)  # Past the end, the last has no weight.
            outs.append(ops.load(split_out.at[split, own, columns], layout))
            lse = ops.load(split_lse.at[split, own], layout.reduce(1))
            scores.append(lse + jnp.where(nth < count, 0.0, -jnp.inf))
        top = functools.reduce(jnp.maximum, scores, state.top)
        decay = jnp.exp(state.top - top)
        acc, total = state.acc * ops.spread(decay, 0, state.acc, layout), state.total * decay
        for out, score in zip(outs, scores, strict=True):
            weight = jnp.exp(score - top)
            acc, total = acc + out * ops.spread(weight, 0, out, layout), total + weight
        return softmax.State(acc, top, total)

    steps = lax.div(count + batch - 1, batch)
    state = lax.fori_loop(0, steps, fold, softmax.start(heads, width, layout))
    ops.store(
        out_ref.at[result, own, columns], softmax.average(state, layout).astype(out_ref.dtype)
    )
    lse = state.top + jnp.log(state.total)
    pl.when(strip == 0)(lambda: ops.store(lse_ref.at[result, own], lse))
