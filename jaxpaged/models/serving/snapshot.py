"""The weights that the engine serves, which training the caller's module cannot change."""

import collections
import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from jaxpaged.cache.spec import KVSpec
from jaxpaged.device.memory import format_bytes, free_memory
from jaxpaged.device.sharding import devices
from jaxpaged.models.relayout import matrix_names, on_mesh, set_form
from jaxpaged.models.serving import buffers
from jaxpaged.models.serving.buffers import can_hold, copy_weight, is_float_weight, share_weight
from jaxpaged.models.serving.flat_model import FlatModel
from jaxpaged.models.weights.forms import Encoding, WeightForm, encoding_of, float_dtype
from jaxpaged.models.weights.sources import leaves_of, with_weights
from pallas_kernels.formats.blocks import BlockType, Quantised


def snapshot(
    model: Any,
    dtype: np.dtype,
    mesh: Mesh | None = None,
    form: WeightForm = WeightForm.FLOAT,
    copy: bool = True,
) -> FlatModel:
    """Takes the model's current weights. Without ``copy`` they are shared, so donate none."""
    _check_module(model)
    ties = _ties(model)
    if mesh is not None:
        model = _laid_out(model, mesh, copy)
    matrices = matrix_names(model)
    if not matrices and form is WeightForm.STORED:
        raise ValueError(
            "weights='stored' needs a built-in family: a model of your own takes 'float', "
            "'int8' or 'int4'"
        )
    matrices = matrices or {x.name for x in leaves_of(model) if isinstance(x.variable, nnx.Param)}

    def take(name: str, x: Any) -> Any:
        held: Encoding = float_dtype(name, dtype) if is_float_weight(x) else x.dtype
        if name in matrices and is_float_weight(x):
            held = form.encoding(name, x.shape, encoding_of(x), dtype)
        if copy:
            return copy_weight(x, held)
        return share_weight(name, x, held, f"dtype={dtype.name!r} with weights={form.value!r}")

    # A new tree, so that setting its form does not reach the caller's module.
    set_form(served := with_weights(model, take), form, dtype)
    return dataclasses.replace(FlatModel.of(served, dtype, form), ties=ties)


def snapshot_like(model_or_state: Any, old: FlatModel, copy: bool = True) -> FlatModel:
    """Returns new weights in the tree, encodings and layout of ``old``, so nothing recompiles.

    An ``nnx.State`` may name only some weights. If stored matrices cannot hold the new values, they
    all become float. A module that computes something else gets a snapshot of its own.
    """
    served = old.build()
    current = _weights(served)
    if isinstance(model_or_state, nnx.State):
        return _with_values(old, _weights_of_state(model_or_state, current, old.ties), copy)
    _check_module(model_or_state)
    ours, theirs = ({k: x.shape for k, x in w.items()} for w in (current, _weights(model_or_state)))
    for name in ours | theirs:
        _check_shape(name, theirs.get(name), ours.get(name))
    model = _laid_out(model_or_state, served.kv_spec.mesh, copy)
    if any(getattr(model, x, None) != getattr(served, x, None) for x in ("kv_spec", "config")):
        raise ValueError("this model's config differs from the engine's: create a new LLM for it")
    # With the served weights, a module that computes the same is the served program.
    twin = with_weights(model, lambda name, own: current.get(name, own))
    set_form(twin, old.form, old.dtype)
    if FlatModel.of(twin, old.dtype, old.form).program == old.program:
        return _with_values(old, _weights(model), copy)
    return snapshot(model, old.dtype, form=old.form, copy=copy)


def _with_values(old: FlatModel, given: dict[str, Any], copy: bool) -> FlatModel:
    served, is_stored = old.build(), copy and old.form is WeightForm.STORED
    current = _weights(served)
    becomes_float = is_stored and not all(
        can_hold(current[k], x, old.dtype) for k, x in given.items()
    )
    if becomes_float:
        _check_room(old, "the stored matrices cannot hold the new values, and as floats they take")

    def take(name: str, like: Any) -> Any:
        new = given.get(name, like)
        held = (
            float_dtype(name, old.dtype)
            if becomes_float and is_float_weight(like)
            else encoding_of(like)
        )
        if name not in given and held == encoding_of(like):
            return like
        if not copy:
            return share_weight(name, new, held, "the engine", like)
        if is_stored and isinstance(held, BlockType) and encoding_of(new) != held:
            return like  # The new floats equal the blocks, so they need no quantising.
        return copy_weight(new, held, like)

    updated = with_weights(served, take)
    if not becomes_float:
        return dataclasses.replace(old, leaves=jax.tree.leaves(updated))
    set_form(updated, WeightForm.FLOAT, old.dtype)
    return dataclasses.replace(FlatModel.of(updated, old.dtype, WeightForm.FLOAT), ties=old.ties)


def float_copy(served: FlatModel) -> Any:
    """Returns a float module of the served values, in buffers of its own."""
    if served.form is not WeightForm.FLOAT:
        _check_room(served, "a float copy of the model takes")
    return snapshot(served.build(), served.dtype).build()


def _check_room(served: FlatModel, what: str) -> None:
    mesh = served.build().kv_spec.mesh
    if (needed := served.float_bytes() // devices(mesh)) > (free := free_memory(mesh)):
        raise ValueError(
            f"{what} {format_bytes(needed)}, but only {format_bytes(free)} is free: "
            "sleep() gives back the pools, and a mesh divides the weights"
        )


def _weights_of_state(
    state: nnx.State, current: dict[str, Array], ties: tuple[tuple[str, ...], ...]
) -> dict[str, Any]:
    given = _weights(state)
    for name, new in given.items():
        if name not in current:
            raise ValueError(
                f"the state has {name}, but the model has no such weight: "
                f"paths start at the model, as in {next(iter(current))}"
            )
        if not isinstance(new, Array | np.ndarray | Quantised):
            raise TypeError(f"weight {name} must be an array, not {type(new).__name__}")
        _check_shape(name, new.shape, current[name].shape)
    for names in ties:  # A state lists a shared variable only once.
        if named := [name for name in names if name in given]:
            given = dict.fromkeys(names, given[named[0]]) | given
    return given


def _weights(tree: Any) -> dict[str, Any]:
    """Returns all weights by name but the random state, to which training may have added."""
    return {
        name: x
        for name, x, variable in leaves_of(tree)
        if not isinstance(variable, nnx.RngState)
        and not (isinstance(x, Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))
    }


def _ties(model: Any) -> tuple[tuple[str, ...], ...]:
    names = collections.defaultdict(list)
    for leaf in leaves_of(model):
        if leaf.variable is not None:
            names[id(leaf.variable), id(leaf.value)].append(leaf.name)
    return tuple(tuple(tied) for tied in names.values() if len(tied) > 1)


def _laid_out(model: Any, mesh: Mesh | None, copy: bool) -> Any:
    if not copy and dataclasses.replace(model.kv_spec, mesh=mesh) != model.kv_spec:
        raise buffers.needs_copy("the model is not laid out for the engine's mesh")
    return on_mesh(model, mesh)


def _check_shape(name: str, given: tuple[int, ...] | None, served: tuple[int, ...] | None) -> None:
    if given != served:
        raise ValueError(
            f"weight {name} has shape {given}, not {served}: "
            "create a new LLM for another architecture"
        )


def _check_module(model: Any) -> None:
    if not isinstance(getattr(model, "kv_spec", None), KVSpec):
        raise TypeError(f"a model must be a Flax module with a kv_spec, not {type(model).__name__}")
