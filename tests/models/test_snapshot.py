"""The engine's weights: copied or shared, and replaced in whole or in part."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxpaged.models.serving.snapshot import snapshot, snapshot_like
from jaxpaged.models.weights.forms import WeightForm
from jaxpaged.models.weights.sources import named_weights
from tests.support import assert_same_tree, tiny
from tests.toy import Toy

F32, BF16 = jnp.dtype("float32"), jnp.dtype("bfloat16")
UP = "layers.1.mlp.up_proj.weight"


@pytest.fixture
def model():
    return jax.tree.map(jnp.copy, tiny("llama"))


def buffers(model):
    return {name: x.unsafe_buffer_pointer() for name, x in named_weights(model).items()}


def moved(before, after):
    """The weights that two served models hold in different buffers."""
    old, new = buffers(before.build()), buffers(after.build())
    return {name for name in old if old[name] != new[name]}


def up_state(values):
    return nnx.State({"layers": {1: {"mlp": {"up_proj": {"weight": values}}}}})


def up(served):
    return named_weights(served.build())[UP]


def test_a_copy_shares_no_buffer(model):
    assert not {*buffers(snapshot(model, F32).build()).values()} & {*buffers(model).values()}


def test_shared_weights_take_no_memory_and_do_not_follow_training(model):
    served = snapshot(model, F32, copy=False)
    assert buffers(served.build()) == buffers(model)
    nnx.update(model, jax.tree.map(lambda x: x + 1, nnx.state(model)))
    model.norm.weight[...] *= 2
    assert_same_tree(served.leaves, jax.tree.leaves(tiny("llama")))
    assert buffers(snapshot_like(model, served, copy=False).build()) == buffers(model)


def test_sharing_leaves_the_callers_module_as_it_was(model):
    served = snapshot(model, F32, form=WeightForm.STORED, copy=False).build()
    assert (served.form, model.form) == (WeightForm.STORED, WeightForm.FLOAT)


def test_sharing_refuses_what_would_need_a_copy(model):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("model",))
    stored = snapshot(tiny("llama", "bfloat16"), F32, form=WeightForm.STORED)
    served, values = snapshot(model, F32, copy=False), up(snapshot(model, F32))
    pinned = jax.device_put(values, jax.devices()[0])
    for attempt, cause in [
        (lambda: snapshot(model, BF16, copy=False), "is float32, and dtype='bfloat16'"),
        (lambda: snapshot(stored.build(), F32, copy=False), "is bfloat16, .* weights='float'"),
        (lambda: snapshot(model, F32, mesh, copy=False), "mesh"),
        (lambda: snapshot_like(model, snapshot(model, F32, mesh), copy=False), "mesh"),
        (lambda: snapshot_like(up_state(values), stored, copy=False), f"{UP} is float32"),
        (lambda: snapshot_like(up_state(np.array(values)), served, copy=False), "not a JAX array"),
        (lambda: snapshot_like(up_state(pinned), served, copy=False), "committed"),
    ]:
        with pytest.raises(ValueError, match=f"copy_weights=False .*{cause}"):
            attempt()


@pytest.mark.parametrize("copy", [True, False])
def test_a_partial_state_changes_only_the_weights_that_it_names(model, copy):
    old = snapshot(model, F32)
    state = jax.tree.map(lambda x: 3 * x, nnx.state(model, nnx.PathContains("up_proj")))
    new = snapshot_like(state, old, copy)
    assert moved(old, new) == {f"layers.{i}.mlp.up_proj.weight" for i in range(3)}
    np.testing.assert_array_equal(up(new), 3 * np.asarray(up(old)))
    assert (buffers(new.build())[UP] == buffers(state)[UP]) == (not copy)
    assert_same_tree(old.leaves, jax.tree.leaves(model))


def test_a_whole_state_is_as_good_as_its_module(model):
    trained = jax.tree.map(lambda x: 2 * x, model)
    trained.layers[0].dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(0))
    new = snapshot_like(nnx.state(trained), snapshot(model, F32))
    assert_same_tree(new.leaves, [2 * x for x in jax.tree.leaves(model)])


@pytest.mark.parametrize("on_mesh", [False, True])
def test_an_update_compiles_nothing(model, on_mesh):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("model",)) if on_mesh else None
    old, program = snapshot(model, F32, mesh), jax.jit(lambda served: up(served).sum())
    program(old)
    ones = np.ones(up(old).shape)
    pinned = jax.device_put(ones, jax.devices()[0])
    for values in (ones, pinned, jnp.asarray(ones, BF16), jnp.full(ones.shape, 1.0)):
        assert program(snapshot_like(up_state(values), old)) == ones.size
    program(snapshot_like(up_state(2 * up(old)), old, copy=False))
    assert program._cache_size() == 1


def test_a_state_that_does_not_fit_is_refused_by_name(model):
    served = snapshot(model, F32)
    with pytest.raises(ValueError, match=r"has head\.weight, but the model has no such"):
        snapshot_like(nnx.State({"head": {"weight": jnp.zeros(3)}}), served)
    with pytest.raises(ValueError, match=rf"{UP} has shape \(3,\), not \(\d+, \d+\)"):
        snapshot_like(up_state(jnp.zeros(3)), served)
    with pytest.raises(TypeError, match=f"{UP} must be an array, not str"):
        snapshot_like(up_state("zeros"), served)


def test_stored_matrices_widen_only_for_values_that_they_cannot_hold():
    old = snapshot(tiny("llama", "bfloat16"), F32, form=WeightForm.STORED)
    values = up(old).astype(F32)
    exact = snapshot_like(up_state(2 * values), old)
    assert (moved(old, exact), up(exact).dtype) == ({UP}, BF16)
    widened = named_weights(snapshot_like(up_state(1.001 * values), old).build())
    assert {x.dtype for x in widened.values()} == {F32}
    assert_same_tree(widened, named_weights(old.build()) | {UP: 1.001 * values})


def test_a_variable_under_two_names_is_updated_under_both():
    model = Toy()
    model.head = model.embed
    old = snapshot(model, F32)
    model.embed[...] *= 2
    for update in (model, nnx.state(model)):
        new = snapshot_like(update, old).build()
        assert_same_tree([new.embed[...], new.head[...]], [model.embed[...]] * 2)
