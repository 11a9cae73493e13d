"""The Pallas matmul of a few tokens, against the gguf package and float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.tools import offline
from pallas_kernels import api
from pallas_kernels.formats.blocks import WORD, BlockType, Quantised
from pallas_kernels.mosaic.dequantize import KINDS
from tests.kernels.backends import KERNELS, long, slow
from tests.kernels.builds import run_alone
from tests.kernels.test_blocks import noise, random_blocks

BF16 = jnp.bfloat16
spec = jax.ShapeDtypeStruct
# Each is dequantized by another test here, or by the same function as its twin.
COVERED = BlockType.Q4_0, BlockType.Q5_0, BlockType.Q8_0, BlockType.Q4_K, BlockType.IQ4_NL


def draw(kind, rows, depth, dtype=BF16, seed=0):
    """A matrix, and its values once they are rounded to ``dtype``."""
    if kind is None:
        values = np.random.default_rng(seed).standard_normal((rows, depth)).astype(dtype)
        return values, np.float64(values)
    matrix, values = random_blocks(kind, rows, depth, seed=seed)
    return matrix, np.float64(values.astype(dtype))


def launches(x, matrices):
    traced = jax.make_jaxpr(lambda *both: api.project(*both, backend=KERNELS))(x, matrices)
    return str(traced).count("name=streamed_matmul")


def check(x, drawn, expected_launches=1):
    matrices, values = zip(*drawn, strict=True)
    assert launches(x, matrices) == expected_launches
    for got, each in zip(api.project(x, matrices, backend=KERNELS), values, strict=True):
        assert got.dtype == jnp.float32
        # To the rounding of a float32 sum of those terms.
        want, bound = np.float64(x) @ each.T, abs(np.float64(x)) @ abs(each).T
        assert got.shape == want.shape and (abs(got - want) <= 1e-6 * bound).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [long(x) if x in COVERED else x for x in KINDS], ids=lambda kind: kind.name
)
def test_every_weight_is_the_one_that_gguf_gives(kind):
    """In some types, these rows are no multiple of 16 bytes."""
    matrix, values = draw(kind, 256, 512)
    for x in np.split(np.eye(512, dtype=BF16), 4):
        assert launches(x, [matrix]) == 1
        [got] = api.project(x, [matrix], backend=KERNELS)
        np.testing.assert_array_equal(got, np.float64(x) @ values.T)


@pytest.mark.parametrize(
    ("kind", "tokens", "rows", "depth", "dtype"),
    [
        (BlockType.Q4_0, 3, 72, 1024, BF16),
        long(BlockType.Q5_K, 20, 256, 4096, jnp.float16),
        long(BlockType.Q8_0, 1, 320, 2304, BF16),
        slow(BlockType.IQ4_NL, 9, 65, 1280, jnp.float16),
        long(BlockType.Q4_K, 32, 64, 3840, BF16),
        slow(BlockType.Q6_K, 2, 136, 3072, BF16),
    ],
)
def test_tiles_and_splits_add_up_to_the_product(kind, tokens, rows, depth, dtype):
    check(noise(tokens, depth).astype(dtype), [draw(kind, rows, depth, dtype)])


@pytest.mark.slow
def test_matrices_of_one_type_share_a_launch():
    shapes = (BlockType.Q8_0, 72), (BlockType.Q4_K, 64), (None, 64), (BlockType.Q8_0, 128)
    drawn = [draw(kind, rows, 512, seed=rows) for kind, rows in shapes]
    check(noise(2, 512).astype(BF16), drawn, expected_launches=2)  # XLA takes the floats.


@pytest.mark.parametrize(
    ("tokens", "rows", "depth", "dtype"),
    [(129, 64, 256, BF16), (1, 63, 256, BF16), (1, 64, 288, BF16), (1, 64, 256, jnp.float32)],
)
def test_xla_makes_the_products_that_the_kernel_cannot(tokens, rows, depth, dtype):
    x = noise(tokens, depth).astype(dtype)
    check(x, [draw(BlockType.Q8_0, rows, depth, dtype)], expected_launches=0)


def test_xla_takes_mxfp4_and_no_other_type():
    assert set(BlockType) - set(KINDS) == {BlockType.MXFP4}
    check(noise(1, 256).astype(BF16), [draw(BlockType.MXFP4, 64, 256)], expected_launches=0)


@pytest.mark.slow
def test_a_token_is_unharmed_by_its_neighbours():
    x, matrices = noise(8, 1024).astype(BF16), [draw(BlockType.Q8_0, 64, 1024)[0]]
    others = np.where(np.arange(8)[:, None] == 5, x, np.nan).astype(BF16)
    [want], [got] = (api.project(y, matrices, backend=KERNELS) for y in (x, others))
    np.testing.assert_array_equal(got[5], want[5])


def builds(cases):
    """Of Gemma 4 12B's gate and up."""
    found = []
    for name, tokens in cases:
        shape = 15360, 3840
        matrix = Quantised(spec(BlockType[name].words_shape(shape), WORD), BlockType[name])
        operands = spec((tokens, shape[1]), BF16), [matrix] * 2
        build = offline.compile_for(90, lambda *x: api.project(*x, backend="pallas"), *operands)
        is_copied = build.temp_bytes > np.prod(shape) / 2
        found.append([build.spill_bytes, "Performance Loss" in build.log, bool(is_copied)])
    return found


@pytest.mark.slow
def test_every_type_builds_with_no_spill_and_no_copy_of_a_matrix():
    cases = [(kind.name, 8) for kind in KINDS] + [("Q8_0", 128), ("Q6_K", 128)]
    assert run_alone(builds, cases) == [[0, False, False]] * len(cases)


def test_other_cards_leave_the_product_to_xla():
    matrix, _ = draw(BlockType.Q8_0, 64, 256)
    with offline.targeting(80):
        assert launches(spec((1, 256), BF16), [matrix]) == 0
