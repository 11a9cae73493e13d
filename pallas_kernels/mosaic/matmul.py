"""The matmul of a few tokens and quantised matrices, on sm_90.

A thread block streams a *tile* of 64 rows through shared memory, a *slice* of their columns at a
time, and dequantizes them in registers. Matrices of one type share a launch. If their tiles
are too few to fill the card, the columns are split too, and XLA adds the splits up.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.blocks import WORD, BlockType, Matrix, Quantised
from pallas_kernels.mosaic import dequantize, lanes, ops, tuning
from pallas_kernels.mosaic.lanes import ROWS
from pallas_kernels.mosaic.ops import Ref
from pallas_kernels.target import Target

MAX_TOKENS = 128  # More would leave no shared memory for two slices of them.
_TOKENS = 8  # wgmma takes a multiple of this.
_ALIGN = 8  # Words. TMA starts and strides only at multiples of 16 bytes.
_SLICE = 256  # Columns, which are whole blocks of every type.
_STRIP = 128  # Columns that are dequantized at once, which take 32 registers.


class _Cut(NamedTuple):
    """How a matrix is cut into copies that TMA can make.

    If its rows are not a multiple of 16 bytes, ``phases`` of them are. So it is taken as that many
    times as wide, a tile has the rows of one phase, and a copy may start a little early.
    """

    kind: BlockType
    words: int  # That hold a slice,
    copied: int  # and that are copied for it.
    slices: int
    phases: int

    @classmethod
    def of(cls, matrix: Quantised) -> Self:
        kind, slices = matrix.kind, matrix.shape[1] // _SLICE
        words = _SLICE // kind.weights * kind.nbytes // WORD.itemsize
        early = _ALIGN - math.gcd(words, _ALIGN)
        # An odd multiple of 16 bytes puts the eight rows that a warp reads in different banks.
        copied = (pl.cdiv(words + early, _ALIGN) | 1) * _ALIGN
        return cls(kind, words, copied, slices, _ALIGN // math.gcd(words * slices, _ALIGN))


def takes(target: Target, x: Array, matrix: Matrix) -> bool:
    """Returns whether the kernel can do this matmul."""
    if target.sm != 90 or x.ndim != 2 or x.dtype not in (jnp.bfloat16, jnp.float16):
        return False
    if not isinstance(matrix, Quantised) or matrix.kind not in dequantize.KINDS:
        return False
    cut, (rows, depth) = _Cut.of(matrix), matrix.shape
    return (
        0 < len(x) <= MAX_TOKENS
        and depth == x.shape[1] == cut.slices * _SLICE
        and rows % cut.phases == 0
        and rows >= ROWS * cut.phases
        and cut.phases * cut.slices * cut.words >= cut.copied
        and matrix.words.size < 2**31
    )


@functools.partial(jax.jit, static_argnames="target")
def project(target: Target, x: Array, matrices: tuple[Quantised, ...]) -> tuple[Array, ...]:
    """Multiplies ``x`` by matrices that the kernel ``takes``."""
    cuts = [_Cut.of(matrix) for matrix in matrices]
    results: dict[int, Array] = {}
    for cut in dict.fromkeys(cuts):
        alike = [index for index, other in enumerate(cuts) if other == cut]
        results |= zip(alike, _launch(target, cut, x, [matrices[i] for i in alike]), strict=True)
    return tuple(results[index] for index in range(len(matrices)))


def _launch(target: Target, cut: _Cut, x: Array, matrices: Sequence[Quantised]) -> list[Array]:
    tokens, padded = len(x), pl.cdiv(len(x), _TOKENS) * _TOKENS
    if tokens > _TOKENS or target.interpreted:  # TMA itself pads fewer, which saves a launch.
        x = jnp.pad(x, ((0, padded - tokens), (0, 0)))
    wide = [matrix.words.reshape(len(matrix) // cut.phases, -1) for matrix in matrices]
    bands = list(itertools.accumulate((pl.cdiv(len(each), ROWS) for each in wide), initial=0))
    tiles = bands[-1] * cut.phases

    def scratch(stages: int) -> tuple[Ref, Ref, Ref]:
        return (
            ops.tiled_smem((stages, padded, _SLICE), x.dtype),
            plgpu.SMEM((stages, ROWS, cut.copied), WORD),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        )

    stages, per_core = tuning.matmul_stages(target, lambda n: ops.shared_bytes(scratch(n)))
    splits = max(min(target.cores * per_core // tiles, cut.slices // tuning.MIN_SPLIT_SLICES), 1)
    out = ops.launch(
        target,
        functools.partial(_kernel, target, cut, bands),
        x,
        wide,
        grid={"split": splits, "tile": tiles},
        kernel_name="streamed_matmul",
        out_type=jax.ShapeDtypeStruct((splits, padded, tiles * ROWS), jnp.float32),
        scratch_types=scratch(stages),
    )
    # Unlike a reduction, these additions fuse into whatever reads the matmul.
    total = functools.reduce(jnp.add, (out[split, :tokens] for split in range(splits)))
    total = total.reshape(tokens, bands[-1], cut.phases, ROWS).swapaxes(2, 3)
    return [
        _without_repeats(total[:, first:end].reshape(tokens, -1), len(matrix), ROWS * cut.phases)
        for matrix, (first, end) in zip(matrices, itertools.pairwise(bands), strict=True)
    ]


def _without_repeats(out: Array, rows: int, band: int) -> Array:
    """Drops the rows that the last band repeats, if bands do not divide the rows."""
    if (rest := rows % band) == 0:
        return out
    return jnp.concatenate([out[:, : rows - rest], out[:, -rest:]], axis=1)


def _kernel(
    target: Target,
    cut: _Cut,
    bands: list[int],  # Each matrix's first. A band is a tile of every phase.
    x: Ref,
    matrices: list[Ref],
    out_ref: Ref,
    x_smem: Ref,
    w_smem: Ref,
    landed: Ref,
) -> None:
    split, tile = lax.axis_index("split"), lax.axis_index("tile")
    band, phase = lax.div(tile, cut.phases), lax.rem(tile, cut.phases)
    splits, (stages, tokens, _) = out_ref.shape[0], x_smem.shape
    first = lax.div(split * cut.slices, splits)
    steps = lax.div((split + 1) * cut.slices, splits) - first

    def locate(step: Array) -> tuple[Array, Array | int]:
        """Returns the word at which a step's copy starts, and how early that is."""
        word = (phase * cut.slices + first + step) * cut.words
        if cut.copied == cut.words:
            return word, 0
        start = jnp.minimum(word & -_ALIGN, matrices[0].shape[1] - cut.copied)
        return start, word - start

    def fetch(step: Array) -> None:
        stage, words = lax.rem(step, stages), pl.ds(locate(step)[0], cut.copied)
        copy = functools.partial(ops.copy, target, barrier=landed.at[stage], cluster=None)
        for matrix, (lo, hi) in zip(matrices, itertools.pairwise(bands), strict=True):
            row = jnp.minimum((band - lo) * ROWS, matrix.shape[0] - ROWS)
            source = matrix.at[pl.ds(row, ROWS), words]
            pl.when((band >= lo) & (band < hi))(functools.partial(copy, source, w_smem.at[stage]))
        # Pallas refuses a static slice past the last token, which TMA fills with zeros.
        rows, columns = pl.ds(0 * step, tokens), pl.ds((first + step) * _SLICE, _SLICE)
        copy(x.at[rows, columns], x_smem.at[stage])

    def multiply(step: Array, acc: Array) -> Array:
        stage = lax.rem(step, stages)
        plgpu.barrier_wait(landed.at[stage])
        pieces = dequantize.pieces(target, cut.kind, w_smem.at[stage], locate(step)[1], _SLICE)
        for at in range(0, _SLICE, _STRIP):
            weights = lanes.interleave(target, [*itertools.islice(pieces, _STRIP // 8)])
            inputs = x_smem.at[stage, :, pl.ds(at, _STRIP)].transpose((1, 0))
            acc = ops.wgmma(target, acc, weights.astype(x.dtype), inputs)

        @pl.when(step + stages < steps)
        def _() -> None:
            ops.fence(target)  # Finish reading the stage before it is refilled.
            fetch(step + stages)

        return acc

    pl.loop(0, jnp.minimum(stages, steps))(fetch)
    acc = lax.fori_loop(0, steps, multiply, ops.full((ROWS, tokens), 0, plgpu.Layout.WGMMA))
    ops.store_transposed(target, out_ref.at[split, :, pl.ds(tile * ROWS, ROWS)], acc)
