"""The card's own ceilings. Each timer gives the seconds that some work would take at that rate."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmarks.gpu.checks import check
from experiments.benchmarks.gpu.race import Result, device_timer
from experiments.benchmarks.gpu.sizes import Sizes
from experiments.timing import Timer, compare


def copying(nbytes: float, sizes: Sizes) -> Timer:
    """The bandwidth counts the bytes read and the bytes written."""
    x = jax.random.normal(jax.random.key(0), (sizes.copy_bytes // 4,))
    copy = jax.jit(jnp.negative)  # JAX may elide a plain copy.
    check("the copy", -copy(x)[None, -1024:], x[None, -1024:], tolerance=0)
    return device_timer(lambda: copy(x), sizes, nbytes / (2 * x.nbytes))


def multiplying(flops: float, sizes: Sizes) -> Timer:
    a, b = jax.random.normal(jax.random.key(0), (2, sizes.matmul, sizes.matmul)).astype("bfloat16")
    matmul = jax.jit(jnp.matmul)
    check("the matmul", matmul(a, b)[-4:], np.asarray(a[-4:], float) @ np.asarray(b, float))
    return device_timer(lambda: matmul(a, b), sizes, flops / (2 * sizes.matmul**3))


def run(sizes: Sizes) -> Iterator[Result]:
    for job, unit, timer in (
        ("copy bandwidth", "GB/s", copying(1e9, sizes)),
        ("bfloat16 matmul rate", "TFLOP/s", multiplying(1e12, sizes)),
    ):
        seconds = compare(sizes.rounds, card=timer)
        yield Result(job, unit, None, {"card": [1 / x for x in seconds["card"]]}, seconds)
