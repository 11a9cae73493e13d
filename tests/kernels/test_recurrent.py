"""The recurrent kernels, against their definitions in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import StateRows, convolve, delta_rule
from pallas_kernels.native import library
from tests.kernels.backends import ON_GPU
from tests.methods.oracle import delta_update

PAGES, NONE = 9, 2**31 - 1
# A fresh row, an idle one, one in place, two that share a source, and one that stores nothing.
SOURCES, TARGETS = [NONE, 7, 2, 4, 4, 1], [0, 7, 2, 5, 6, NONE]
COUNTS = {"mixed": [70, 0, 1, 2, 131, 3], "decode": [1, 0, 1, 1, 1, 1]}
COUNTS["invariant"] = COUNTS["mixed"]
SETS = [] if ON_GPU else library.instruction_sets()
NATIVE = pytest.mark.parametrize("backend", SETS, indirect=True)


@pytest.fixture(params=["xla", *SETS])
def backend(request):
    with library.assume(None if request.param == "xla" else request.param):
        yield "xla" if request.param == "xla" else "native"


def batch(counts, sources=SOURCES, targets=TARGETS):
    return StateRows(*map(np.int32, (np.cumsum([0, *counts]), sources, targets)))


def by_definition(update, inputs, pool, rows):
    pool, before, outputs = pool.astype(float), pool, []
    for row, (source, target) in enumerate(zip(rows.source, rows.target, strict=True)):
        state = before[source].astype(float) if source < len(pool) else np.zeros(pool.shape[1:])
        for token in range(*rows.q_indptr[row : row + 2]):
            state, out = update(state, *(x[token] for x in inputs))
            outputs.append(out)
            if target < len(pool):
                pool[target] = state
    padding = [0 * outputs[0]] * (len(inputs[0]) - len(outputs))
    return np.stack(outputs + padding), pool


def delta_inputs(tokens, key_heads=2, heads=4, key_dim=16, value_dim=24, padding=3):
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, tokens + padding, key_heads, key_dim))
    k /= np.linalg.norm(k, axis=2, keepdims=True)
    v = rng.normal(size=(len(q), heads, value_dim))
    inputs = [q, k, v, -np.exp(rng.uniform(-7, 4, v.shape[:2])), rng.uniform(size=v.shape[:2])]
    for x in inputs:
        x[tokens:] = np.nan
    pool = rng.normal(size=(PAGES, heads, key_dim, value_dim))
    return [x.astype(np.float32) for x in inputs], pool.astype(np.float32)


def convolution_inputs(tokens, channels=21, width=4, padding=2):
    rng = np.random.default_rng(0)
    x, weight, pool = (
        rng.normal(size=shape).astype(np.float32)
        for shape in [(tokens + padding, channels), (channels, width), (PAGES, width - 1, channels)]
    )
    x[tokens:] = np.nan
    return x, weight, pool


def convolved_by_definition(x, weight, pool, rows):
    def update(state, token):
        window = np.vstack([state, token])
        return window[1:], (window * weight.T).sum(axis=0)

    return by_definition(update, [x], pool, rows)


def delta_layer(tokens):
    """A function of the inputs, a pool and rows, with some inputs and a pool. Threads share it."""
    inputs, pool = delta_inputs(tokens, value_dim=70, padding=0)
    return (lambda inputs, *rest: delta_rule(*inputs, *rest, backend="native")), inputs, pool


def convolution_layer(tokens):
    x, weight, pool = convolution_inputs(tokens, channels=600, padding=0)
    return (lambda inputs, *rest: convolve(*inputs, weight, *rest, backend="native")), [x], pool


LAYERS = pytest.mark.parametrize("layer", [delta_layer, convolution_layer])


def assert_close(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=2e-5), got, want)


@pytest.mark.parametrize("mode", COUNTS)
def test_the_delta_rule_follows_its_definition(backend, mode):
    rows = batch(COUNTS[mode])
    inputs, pool = delta_inputs(sum(COUNTS[mode]))
    got = delta_rule(*inputs, pool, rows, mode=mode, backend=backend)
    assert_close(got, by_definition(delta_update, inputs, pool, rows))


def test_a_nan_stays_in_its_own_row(backend):
    rows = batch(COUNTS["mixed"])
    inputs, pool = delta_inputs(sum(COUNTS["mixed"]))
    inputs[2][71] = np.nan
    out, pool = delta_rule(*inputs, pool, rows, backend=backend)
    assert np.flatnonzero(np.isnan(out).any(axis=(1, 2))).tolist() == [71, 72]
    assert np.flatnonzero(np.isnan(pool).any(axis=(1, 2, 3))).tolist() == [5]


@pytest.mark.parametrize("counts", COUNTS.values(), ids=COUNTS)
def test_the_convolution_follows_its_definition(backend, counts):
    operands = *convolution_inputs(sum(counts)), batch(counts)
    assert_close(convolve(*operands, backend=backend), convolved_by_definition(*operands))


@NATIVE
@pytest.mark.parametrize("dims", [(1, 1, 1, 1), (1, 3, 5, 131), (2, 2, 33, 64)], ids=str)
def test_the_delta_rule_takes_any_dims(backend, dims):
    rows, (inputs, pool) = batch([5, 0, 1, 2, 3, 3]), delta_inputs(14, *dims)
    got = delta_rule(*inputs, pool, rows, backend=backend)
    assert_close(got, by_definition(delta_update, inputs, pool, rows))


@NATIVE
@pytest.mark.parametrize(("channels", "width"), [(1, 2), (256, 4), (531, 7)])
def test_the_convolution_takes_any_dims(backend, channels, width):
    operands = *convolution_inputs(18, channels, width), batch([9, 0, 1, 2, 3, 3])
    assert_close(convolve(*operands, backend=backend), convolved_by_definition(*operands))


@NATIVE
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float8_e5m2])
def test_the_convolution_rounds_once(backend, dtype):
    x, *rest = *convolution_inputs(18), batch([9, 0, 1, 2, 3, 3])
    out, pool = convolve(x.astype(dtype), *rest, backend=backend)
    wide, wide_pool = convolve(np.float32(x.astype(dtype)), *rest, backend=backend)
    assert np.asarray(out).tobytes() == np.asarray(wide).astype(dtype).tobytes()
    np.testing.assert_array_equal(pool, wide_pool)


def test_decode_passes_over_a_row_of_several_tokens(backend):
    inputs, pool = delta_inputs(sum(COUNTS["decode"]))
    rows = batch([1, 0, 2, 1, 1, 0])
    out, new = delta_rule(*inputs, pool, rows, mode="decode", backend=backend)
    assert np.flatnonzero(np.asarray(out).any(axis=(1, 2))).tolist() == [0, 3, 4]
    assert np.flatnonzero((new != pool).any(axis=(1, 2, 3))).tolist() == [0, 5, 6]


@NATIVE
@LAYERS
def test_a_token_s_bits_ignore_chunks_neighbours_and_threads(backend, layer):
    run, inputs, pool = layer(40)
    want, want_pool = run(inputs, pool, batch([40], [1], [2]))
    outputs, source = [], 1
    for tokens in np.split(np.arange(40), [1, 3, 4, 21, 39]):
        if len(tokens) == 1:  # Too little work for a second thread.
            out, pool = run([x[tokens] for x in inputs], pool, batch([1], [source], [2]))
        else:
            rows = batch([7, len(tokens)], [0, source], [0, 2])
            out, pool = run([np.roll(x, 7 - tokens[0], axis=0) for x in inputs], pool, rows)
            out = np.asarray(out)[7 : 7 + len(tokens)]
        outputs.append(out)
        source = 2
    np.testing.assert_array_equal(np.concatenate(outputs), want)
    np.testing.assert_array_equal(np.asarray(pool)[1:], np.asarray(want_pool)[1:])


@NATIVE
@LAYERS
def test_bad_bounds_are_padding_and_bad_pages_are_none(backend, layer):
    run, inputs, pool = layer(40)
    # Only the rows from 2 to 5 and from 5 to 9 are in range, in order and no earlier row's.
    bounds = [-NONE - 1, -1, 2, 5, 9, 3, 12, 41, NONE, 40]
    sources, targets = [0, 0, -1, PAGES, 0, 0, 0, 0, 0], [1, 1, 3, -NONE - 1, 1, 1, 1, 1, 1]
    got = run(inputs, pool, StateRows(*map(np.int32, (bounds, sources, targets))))
    want = run(inputs, pool, StateRows(*map(np.int32, ([2, 5, 9], [NONE, NONE], [3, NONE]))))
    jax.tree.map(np.testing.assert_array_equal, got, want)
    assert np.flatnonzero(np.reshape(got[0], (40, -1)).any(axis=1)).tolist() == [*range(2, 9)]


@NATIVE
def test_a_state_decays_to_zero_and_not_to_slow_subnormals(backend):
    run, (q, k, v, log_decay, beta), pool = delta_layer(40)
    inputs = q, k, v, np.full_like(log_decay, np.log(1e-41) / 40), 0 * beta
    _, pool = run(inputs, pool, batch([40], [1], [2]))
    assert not np.asarray(pool)[2].any()


@pytest.mark.parametrize("backend", SETS[-1:], indirect=True)
@LAYERS
def test_a_donated_pool_is_not_copied(backend, layer):
    run, inputs, pool = layer(2)
    operands = inputs, jnp.array(pool), batch([1, 1], [1, 3], [2, 3])
    address = operands[1].unsafe_buffer_pointer()
    compiled = jax.jit(run, donate_argnums=1).lower(*operands).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pool[0].nbytes
    assert compiled(*operands)[1].unsafe_buffer_pointer() == address


@pytest.mark.parametrize("backend", SETS[-1:], indirect=True)
@pytest.mark.parametrize("kernel", ["convolve", "delta_rule"])
def test_the_library_checks_each_operand_itself(backend, kernel):
    if kernel == "convolve":
        *inputs, pool = convolution_inputs(2)
        results, options = (inputs[0], pool), {}
    else:
        inputs, pool = delta_inputs(2)
        results, options = (inputs[2], pool), {"decode": False}
    operands, target = [*inputs, pool, *batch([2], [0], [0])], library.target(kernel)
    with pytest.raises(jax.errors.JaxRuntimeError, match="the pool must be aliased"):
        jax.block_until_ready(jax.ffi.ffi_call(target, results)(*operands, **options))
    for nth, operand in enumerate(operands):
        wrong = [*operands[:nth], np.repeat(operand, 2, axis=-1), *operands[nth + 1 :]]
        aliased = results[0], wrong[len(inputs)]
        call = jax.ffi.ffi_call(target, aliased, input_output_aliases={len(inputs): 1})
        with pytest.raises(jax.errors.JaxRuntimeError, match="has the wrong shape"):
            jax.block_until_ready(call(*wrong, **options))
