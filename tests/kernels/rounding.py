"""What docs/formats.md says that a scaled pool stores, in float64 and one vector at a time."""

import jax.numpy as jnp
import numpy as np

from pallas_kernels import Code
from pallas_kernels.checks.reference import hadamard


def rounded(x, code):
    return np.apply_along_axis(_one, -1, np.float64(x), Code(code))


def _one(y, code):
    if code is Code.FP8:
        scale = 2.0 ** (np.frexp(abs(y).max())[1] - 8)
        return np.float64((y / scale).astype(jnp.float8_e4m3fn)) * scale
    if code is Code.INT8:
        return hadamard(np.multiply(*_integers(hadamard(y), 8, [127])))
    peaks = 7, 7.35, 7.7, 8, 8.35, 8.7, 9.05, 9.4
    halves = (_integers(half, 4, peaks) for half in np.split(hadamard(y), 2))
    return hadamard(
        np.concatenate([codes * float(jnp.bfloat16.dtype.type(s)) for codes, s in halves])
    )


def _integers(y, bits, peaks):
    peak = y.max() if y.max() >= -y.min() else y.min()
    if peak == 0:
        return y, 0
    tries = [np.round(y * -at / peak).clip(-(2**bits) // 2, 2**bits // 2 - 1) for at in peaks]
    codes = max(tries, key=lambda c: (c @ y) ** 2 / (c @ c))
    return codes, (y @ y) / (codes @ y)
