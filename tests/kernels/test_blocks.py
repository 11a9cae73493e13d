"""Products with quantised and grouped matrices, against the gguf package and float64."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import api
from pallas_kernels.formats.blocks import BlockType, Quantised
from pallas_kernels.native import library
from pallas_kernels.xla.dequantize import dequantize
from pallas_kernels.xla.matmul import deal
from tests.kernels.backends import ON_GPU
from tests.kernels.matmuls import (
    assert_product,
    assert_rounded_product,
    every_exponent,
    noise,
    random_blocks,
)

SETS = [] if ON_GPU else library.instruction_sets()
KINDS = pytest.mark.parametrize("kind", BlockType, ids=lambda kind: kind.name)


@pytest.fixture(params=["xla", *SETS])
def backend(request):
    with library.assume(None if request.param == "xla" else request.param):
        yield "xla" if request.param == "xla" else "native"


@KINDS
def test_a_type_is_the_one_that_gguf_numbers_so(kind):
    theirs = gguf.GGMLQuantizationType(kind.number)
    assert (theirs.name, *gguf.GGML_QUANT_SIZES[theirs]) == (kind.name, kind.weights, kind.nbytes)


@KINDS
def test_widening_gives_the_bits_that_gguf_gives(kind):
    """A saved context's fingerprint is of those bits. Some factors here are subnormal."""
    matrix, values = random_blocks(kind, 5, 512, scale=1e-4)
    assert np.asarray(dequantize(matrix, jnp.float32)).tobytes() == values.tobytes()


@pytest.mark.parametrize("blocks", [1, 2, 3])
def test_every_mxfp4_exponent_widens_to_the_bits_that_gguf_gives(blocks):
    """The least give subnormal values, and the greatest infinite ones."""
    matrix, values = every_exponent(blocks)
    assert np.asarray(dequantize(matrix, jnp.float32)).tobytes() == values.tobytes()


@pytest.mark.parametrize(("depth", "row_bytes"), [(32, 18), (64, 34), (96, 52), (2880, 1530)])
def test_mxfp4_rows_take_at_most_one_byte_more_than_in_gguf(depth, row_bytes):
    matrix, _ = random_blocks(kind := BlockType.MXFP4, 2, 3, depth)
    assert matrix.shape == (2, 3, depth) and matrix.words.shape == kind.words_shape(matrix.shape)
    rows = matrix.words.view(np.uint8).reshape(2, 3, row_bytes)
    again = Quantised.from_bytes(rows, kind)
    assert again.shape == matrix.shape and np.shares_memory(again.words, matrix.words)
    with pytest.raises(ValueError, match="cannot reshape"):
        Quantised.from_bytes(rows[..., :-2], kind)


def test_a_gather_keeps_words_that_would_be_nan():
    words = np.arange(17 * 2**12).astype(np.uint16).view(np.float16).reshape(-1, 4, 17)
    rows = np.arange(len(words))[::-1]
    gathered = jax.jit(lambda x, rows: x[rows])(Quantised(words, BlockType.Q8_0), rows)
    assert np.asarray(gathered.words).tobytes() == words[rows].tobytes()


@pytest.mark.parametrize("rows", [1, 67])
def test_the_xla_matmul_reads_every_type(rows):
    pairs, x = [random_blocks(kind, 13, 768) for kind in BlockType], noise(rows, 768)
    products = api.project(x, [matrix for matrix, _ in pairs], backend="xla")
    for got, (_, values) in zip(products, pairs, strict=True):
        assert_product(np.asarray(got), x, values)


def test_xla_widens_a_part_of_one_quantised_matrix_at_a_time():
    def chain(x, matrices):
        for matrix in matrices:
            [x] = api.project(x, (matrix,), backend="xla")
        return x

    small, large = (random_blocks(BlockType.Q4_K, rows, 1024)[0] for rows in (1024, 32768))
    compiled = jax.jit(chain).lower(noise(1, 1024), [small] * 16 + [large]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * large.size / 4


@pytest.mark.parametrize("rows", [1, 9, 150])
@pytest.mark.parametrize("kind", [None, BlockType.Q5_K])
def test_a_grouped_matmul_reads_only_the_chosen_matrices(backend, rows, kind):
    matrices, values = random_blocks(kind or BlockType.Q8_0, 6, 53, 256)
    matrices = matrices if kind else values.copy()
    (matrices.words if kind else matrices)[[0, 5]] = np.nan
    x, chosen = noise(rows, 256), np.resize(np.int32([3, 1, 3, -1, 4, 6, 3, 2**31 - 1, 3]), rows)
    got = np.asarray(api.project_grouped(x, matrices, chosen, backend=backend))
    check = assert_rounded_product if kind and backend == "native" else assert_product
    for index in np.intersect1d(chosen, (1, 3, 4)):
        check(got[chosen == index], x[chosen == index], values[index])
    assert not got[(chosen < 0) | (chosen > 5)].any()


@pytest.mark.parametrize("depth", [96, 320])
def test_a_grouped_matmul_reads_mxfp4(backend, depth):
    matrices, values = random_blocks(BlockType.MXFP4, 3, 37, depth)
    x, chosen = noise(6, depth), np.int32([2, 0, 2, 2, 1, 0])
    got = np.asarray(api.project_grouped(x, matrices, chosen, backend=backend))
    check = assert_rounded_product if backend == "native" else assert_product
    for index, matrix in enumerate(values):
        check(got[chosen == index], x[chosen == index], matrix)


@pytest.mark.skipif(ON_GPU, reason="the native kernels are for a CPU")
def test_the_native_grouped_matmul_has_a_gradient():
    x, matrices, chosen = noise(5, 8), noise(3, 4, 8), np.int32([2, 0, 2, 2, 0])
    gradient = jax.grad(lambda w: api.project_grouped(x, w, chosen, backend="native").sum())
    want = [np.tile(x[chosen == index].sum(axis=0), (4, 1)) for index in range(3)]
    np.testing.assert_allclose(gradient(matrices), want, atol=1e-6)


@pytest.mark.parametrize("tokens", [1, 17, 512])
def test_xla_computes_under_twice_the_rows_that_were_chosen(tokens):
    spread = np.arange(tokens * 8, dtype=np.int32)
    for chosen in (spread % 128, spread % 8, spread % 127):
        tile, row, owners, height = jax.device_get(jax.jit(deal, static_argnums=1)(chosen, 128))
        assert len(owners) * height < 2 * chosen.size
        assert len(np.unique(tile * height + row)) == chosen.size
        np.testing.assert_array_equal(owners[tile], chosen)


@pytest.mark.parametrize("name", SETS[-1:])
@pytest.mark.parametrize(
    ("depth", "shape", "dtype", "kind", "message"),
    [
        (64, (4, 2, 17), "float16", 2, "has the wrong shape"),
        (96, (4, 2, 17), "float16", 8, "has the wrong shape"),
        (70, (4, 2, 17), "float16", 8, "has the wrong shape"),
        (96, (4, 1, 17), "float16", 39, "has the wrong shape"),
        (96, (4, 1, 25), "float16", 39, "has the wrong shape"),
        (64, (4, 2, 17), "uint8", 8, "has the wrong dtype"),
        (64, (4, 2, 17), "float16", 9, "has an unknown type of block"),
    ],
)
def test_the_library_checks_blocks_itself(name, depth, shape, dtype, kind, message):
    x, words, result = noise(2, depth), np.zeros(shape, dtype), jax.ShapeDtypeStruct((2, 4), "f")
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"a matrix {message}"):
        call = jax.ffi.ffi_call(library.target("matmul"), result)
        call(x, words, kinds=np.int32([kind])).block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"a matrix {message}"):
        call = jax.ffi.ffi_call(library.target("grouped_matmul"), result)
        call(x, words[None], np.int32([0, 0]), kind=np.int32(kind)).block_until_ready()
