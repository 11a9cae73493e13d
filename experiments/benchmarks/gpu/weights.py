"""The matmuls of one decoder layer, on 16-bit and on quantised weights."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from experiments.benchmarks.gpu.card import copying
from experiments.benchmarks.gpu.cases import random_matrix
from experiments.benchmarks.gpu.checks import check
from experiments.benchmarks.gpu.race import (
    AS_IF_16_BITS,
    OURS,
    YARDSTICK,
    Result,
    device_timer,
    scores,
)
from experiments.benchmarks.gpu.sizes import Sizes
from experiments.timing import compare
from pallas_kernels.api import project
from pallas_kernels.formats.blocks import BlockType, Matrix
from pallas_kernels.operands import Backend
from pallas_kernels.xla.dequantize import dequantize

KINDS = None, BlockType.Q8_0, BlockType.Q6_K, BlockType.Q4_K, BlockType.IQ4_NL
Groups = list[list[Matrix]]  # The matrices of a group have one input.


def shapes(sizes: Sizes) -> list[list[tuple[int, int]]]:
    """Q, K and V; the output; gate and up; down."""
    config = sizes.config
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    q, kv = (config["head_dim"] * config[f"num_{x}_heads"] for x in ("attention", "key_value"))
    outputs = [(q, kv, kv), (hidden,), (wide, wide), (hidden,)]
    return [
        [(rows, depth) for rows in group]
        for group, depth in zip(outputs, (hidden, q, hidden, wide), strict=True)
    ]


@functools.partial(jax.jit, static_argnums=0)
def chain(backend: Backend, x: Array, groups: Groups) -> Array:
    """As in a model, each group waits for the one before."""
    for matrices in groups:
        depth = matrices[0].shape[1]
        x = jnp.tile(x, (1, -(-depth // x.shape[1])))[:, :depth].astype(jnp.bfloat16)
        first, *others = project(x, matrices, backend=backend)
        x = first + sum(jnp.tile(y, (1, first.shape[1] // y.shape[1])) for y in others)
    return x


def run(sizes: Sizes) -> Iterator[Result]:
    layer = shapes(sizes)
    floor = copying(2 * sum(rows * depth for group in layer for rows, depth in group), sizes)
    for kind in KINDS:
        seeds = iter(range(2**31))
        groups = [
            [random_matrix(next(seeds), shape, kind) for shape in group]
            for group in layer * sizes.layers
        ]
        floats = [[dequantize(matrix, jnp.bfloat16) for matrix in group] for group in groups]
        for tokens in sizes.model_seqs:
            job = f"a layer's matmuls, {kind.name if kind else 'bfloat16'}, {tokens} tokens"
            x = jax.random.normal(jax.random.key(0), (tokens, layer[0][0][1]))
            want, timers = chain("xla", x, floats), {YARDSTICK: floor}
            for name, backend in {OURS: sizes.backend, "our XLA": "xla"}.items():
                program = functools.partial(chain, backend, x, groups)
                check(f"{job}: {name}", program(), want)
                timers[name] = device_timer(program, sizes, 1 / sizes.layers)
            seconds = compare(sizes.rounds, **timers)
            yield Result(job, AS_IF_16_BITS, None, scores(seconds), seconds)
