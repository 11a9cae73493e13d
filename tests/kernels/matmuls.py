"""Random quantised matrices, and what their products must be."""

import gguf
import numpy as np

from pallas_kernels.formats.blocks import BlockType, Quantised

# Where each type has its float16 factors, if not in its first two bytes alone.
FACTORS = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,)}
FACTORS |= {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def random_blocks(kind, *shape, seed=0, scale=1e-3):
    """A matrix of any bytes but for finite factors, and its values as the gguf package has them."""
    rng = np.random.default_rng(seed)
    data = rng.integers(256, size=(*shape[:-1], shape[-1] // kind.weights, kind.nbytes), dtype="B")
    return with_factors(kind, data, lambda shape: rng.standard_normal(shape) * scale)


def with_factors(kind, data, factors):
    """Likewise from bytes [..., blocks, nbytes], once ``factors(shape)`` has replaced theirs."""
    if kind is BlockType.MXFP4:  # Its factor is a power of two.
        data[..., 0] = np.frexp(factors(data.shape[:-1]))[1] + 127
    else:
        for at in FACTORS.get(kind.name, (0,)):
            data[..., at : at + 2] = np.float16(factors((*data.shape[:-1], 1))).view(np.uint8)
    return from_blocks(kind, data)


def from_blocks(kind, data):
    """Likewise from those bytes as they are."""
    rows = data.reshape(*data.shape[:-2], -1)
    with np.errstate(over="ignore"):
        values = gguf.dequantize(rows, gguf.GGMLQuantizationType[kind.name])
    return Quantised.from_bytes(rows, kind), values


def every_exponent(blocks):
    """An MXFP4 matrix whose row ``i`` has the scale byte ``i``, and every code in each block."""
    data = np.empty((256, blocks, 17), np.uint8)
    data[..., 0], data[..., 1:] = np.arange(256)[:, None], np.arange(16) * 15 + 15
    return from_blocks(BlockType.MXFP4, data)


def noise(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def assert_product(got, x, values):
    """To the rounding of a float32 sum of those terms."""
    want, bound = np.float64(x) @ np.float64(values).T, abs(x) @ abs(values).T
    assert (abs(got - want) <= 1e-6 * bound).all()


def assert_rounded_product(got, x, values):
    """To the relative error that the manual promises for rounded activations, in all and by row.

    A row's terms may cancel by chance, and it is then held to the size that is usual for them.
    """
    x, values, norm = np.float64(x), np.float64(values), np.linalg.norm
    want, usual = x @ values.T, norm(x, axis=1) * norm(values) / x.shape[1] ** 0.5
    assert norm(got - want) <= 5e-4 * norm(want)
    assert (norm(got - want, axis=1) <= 5e-4 * np.maximum(norm(want, axis=1), usual)).all()
