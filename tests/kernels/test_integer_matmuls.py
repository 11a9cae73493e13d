"""The native product of quantised matrices, on each instruction set, against the gguf package."""

import numpy as np
import pytest

from pallas_kernels import api
from pallas_kernels.formats.blocks import BlockType
from pallas_kernels.native import library
from tests.kernels.backends import ON_GPU
from tests.kernels.matmuls import (
    assert_rounded_product,
    every_exponent,
    noise,
    random_blocks,
    with_factors,
)

pytestmark = pytest.mark.skipif(ON_GPU, reason="the native kernels are for a CPU")
LARGEST_CODE = 32767


@pytest.fixture(params=[] if ON_GPU else library.instruction_sets(), autouse=True)
def each_set(request):
    with library.assume(request.param):
        yield


def every_type(outputs, depth, **options):
    kinds = [kind for kind in BlockType if depth % kind.weights == 0]
    return [random_blocks(kind, outputs, depth, **options) for kind in kinds]


def products(x, pairs):
    """Each matrix's product, from one call, beside its values."""
    results = api.project(x, [matrix for matrix, _ in pairs], backend="native")
    return [(np.asarray(got), values) for got, (_, values) in zip(results, pairs, strict=True)]


def together_and_alone(x, pairs):
    """One row has a kernel of its own."""
    alone = zip(*(products(row[None], pairs) for row in x), strict=True)
    stacked = [(np.concatenate([got for got, _ in rows]), rows[0][1]) for rows in alone]
    return products(x, pairs) + stacked


@pytest.mark.parametrize(
    ("rows", "outputs", "depth"),
    [(1, 67, 2304), (2, 33, 96), (7, 64, 352), (13, 41, 768), (261, 19, 256)],
)
def test_every_type_is_within_the_promised_error(rows, outputs, depth):
    x = noise(rows, depth)
    for got, values in products(x, every_type(outputs, depth)):
        assert_rounded_product(got, x, values)


@pytest.mark.parametrize(("rows", "outputs", "depth"), [(1, 1, 32), (1, 35, 512), (8, 3, 288)])
def test_rounding_the_activations_is_the_only_error(rows, outputs, depth):
    """These are whole steps of 1 already. Some factors are subnormal."""
    x = np.round(noise(rows, depth) * 1500)
    x[:, ::256] = LARGEST_CODE
    for got, values in products(x, every_type(outputs, depth, scale=1e-4)):
        # To float32's rounding. An offset's share is added apart, and may cancel the codes'.
        bound = 1e-6 * abs(x).sum(axis=1)[:, None] * abs(values).max(axis=1)
        assert (abs(got - np.float64(x) @ np.float64(values).T) <= bound).all()


def test_outliers_and_any_scale_stay_within_the_promised_error():
    x = noise(8, 512)
    x[:4, 5] = 30, 1e3, 1e4, 1e5  # As a model's massive activations are.
    x[4:] *= np.float32([1e-25, 1e-3, 1e5, 1e30])[:, None]
    x[5] = np.sign(x[5]) + x[5] * 100  # The sum of magnitudes limits the step most for these.
    for got, values in products(x, every_type(64, 512)):
        assert_rounded_product(got, x, values)


def test_an_outlier_that_meets_no_weight_stays_within_the_bound_on_each_result():
    """It coarsens its neighbours' step and adds nothing, so the relative error has no bound."""
    x, pairs = noise(3, 256), [random_blocks(BlockType.Q8_0, 40, 256)]
    x[:, 0] = 1e2, 1e4, 1e6
    pairs[0][0].words.view(np.uint8)[:, 0, 2] = pairs[0][1][:, 0] = 0
    for got, values in together_and_alone(x, pairs):
        bound = 2.5e-4 * np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(values, axis=1))
        assert (abs(got - np.float64(x) @ np.float64(values).T) <= bound).all()


def test_a_row_has_the_same_bits_alone_among_others_and_among_padding():
    x, pairs = noise(15, 512), every_type(37, 512)
    x[3] *= 1e6
    x[4, 0] = np.nan
    whole = products(x, pairs)
    for order in ([2], [2] * 15, [9, 2], [4, 3, 2, *[0] * 12], range(15)[::-1]):
        for (got, _), (want, _) in zip(products(x[order], pairs), whole, strict=True):
            np.testing.assert_array_equal(got, want[order])


def test_a_matrix_has_the_same_bits_whatever_shares_its_call():
    x, pairs = noise(3, 256), every_type(5, 256)
    pairs.append((noise(5, 256), None))
    for pair, (want, _) in zip(pairs, products(x, pairs), strict=True):
        np.testing.assert_array_equal(products(x, [pair])[0][0], want)


def test_nan_and_infinity_come_out_as_in_float_arithmetic():
    x = noise(7, 512)
    x[0, 1] = x[1, 511] = np.nan
    x[2, 2], x[3, 301] = np.inf, -np.inf
    x[4, [6, 7]] = x[5, [255, 256]] = np.inf
    for got, values in together_and_alone(x, every_type(40, 512)):
        with np.errstate(invalid="ignore"):
            want = (np.float64(x[:6, None]) * values).sum(axis=2)
        assert np.isposinf(want).any() and np.isneginf(want).any()
        np.testing.assert_array_equal(got[:6], want)
        assert_rounded_product(got[6:], x[6:], values)


def test_a_nan_factor_reaches_its_own_column():
    """No bits of an MXFP4 block stand for NaN."""
    x = noise(2, 256)
    pairs = [pair for pair in every_type(5, 256) if pair[0].kind is not BlockType.MXFP4]
    for matrix, _ in pairs:
        matrix.words[3, 0] = np.nan
    for got, _ in together_and_alone(x, pairs):
        np.testing.assert_array_equal(np.isnan(got), [np.arange(5) == 3] * 2)


def test_a_matmul_takes_every_mxfp4_exponent():
    """One activation picks out each weight. Past the exponent 228, a sum may overflow."""
    x = np.eye(96, dtype=np.float32)[[1, 9, 45, 95]] * LARGEST_CODE
    for got, values in together_and_alone(x, [every_exponent(3)]):
        want = np.float64(x) @ np.float64(values[:229]).T
        np.testing.assert_array_equal(got[:, 2:229], want[:, 2:])
        assert not got[:, :2].any()
        assert (got[:, 229:] * np.sign(want[:, -1:]) > abs(want[:, -1:])).all()


def test_zeros_give_zeros():
    x, pairs = noise(3, 512), every_type(40, 512)
    x[0], x[1, :256], x[2] = 0, 0, 1e-44
    for matrix, values in pairs:
        matrix.words[7] = values[7] = 0
    for got, values in together_and_alone(x, pairs):
        assert not got[0].any() and not got[:, 7].any() and (abs(got[2]) < 1e-37).all()
        assert_rounded_product(got[1:2], x[1:2], values)


@pytest.mark.parametrize(("factor", "size"), [(65504, 1), (2**-24, np.finfo("f").max)])
def test_the_largest_weights_and_activations_overflow_nothing(factor, size):
    """Every weight of a row is the same, and so is the sign of every activation."""
    pairs = []
    for kind in BlockType:
        data = np.empty((5, 512 // kind.weights, kind.nbytes), np.uint8)
        data[:] = np.uint8([0x00, 0xFF, 0x80, 0x7F, 0x00])[:, None, None]
        if kind is BlockType.Q6_K:
            data[4, :, 192:208] = 0x80  # A code of -32 with a scale of -128.
        pairs.append(with_factors(kind, data, lambda shape: np.full(shape, factor)))
    # From one largest activation in each 256 to all of them, which passes both limits on the step.
    counts = np.array([1, 16, 17, 33, 34, 64, 65, 256])[:, None]
    x = np.float32((np.arange(512) % 256 < counts) * size)
    x = np.concatenate([x, -x])
    for got, values in together_and_alone(x, pairs):
        assert_rounded_product(got, x, values)
