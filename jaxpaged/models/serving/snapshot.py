"""The weights that the engine serves, which training the caller's module cannot change."""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from jaxpaged.cache.spec import KVSpec
from jaxpaged.device.memory import format_bytes, free_memory
from jaxpaged.device.sharding import devices
from jaxpaged.models.relayout import matrix_names, on_mesh, set_form
from jaxpaged.models.serving.buffers import (
    can_hold,
    copy_weight,
    is_float_weight,
    needs_copy,
    share_weight,
)
from jaxpaged.models.serving.flat_model import FlatModel
from jaxpaged.models.weights.forms import Encoding, WeightForm, encoding_of
from jaxpaged.models.weights.sources import Leaf, leaves_of, with_weights
from pallas_kernels.formats.blocks import Quantised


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
        held: Encoding = dtype if is_float_weight(x) else x.dtype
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
    if isinstance(model_or_state, nnx.State):
        given = _weights_of_state(model_or_state, _weights(served), old.ties)
        return _with_values(old, given, copy)
    model = _checked_module(model_or_state, served, copy)
    if _computes_alike(model, old):
        return _with_values(old, _weights(model), copy)
    return snapshot(model, old.dtype, form=old.form, copy=copy)


def _computes_alike(model: Any, old: FlatModel) -> bool:
    """Returns whether ``model`` would be the served program, if it had the served weights."""
    current = _weights(old.build())
    twin = with_weights(model, lambda name, own: current.get(name, own))
    set_form(twin, old.form, old.dtype)
    return FlatModel.of(twin, old.dtype, old.form).program == old.program


def _with_values(old: FlatModel, given: dict[str, Any], copy: bool) -> FlatModel:
    served = old.build()
    current = _weights(served)
    if copy and old.form is WeightForm.STORED:
        if not all(can_hold(current[name], new, old.dtype) for name, new in given.items()):
            return _turned_to_float(old, given)
        # Floats that equal the blocks need no quantising.
        given = {k: x for k, x in given.items() if _is_alike(x, current[k])}

    def take(name: str, like: Any) -> Any:
        if name not in given:
            return like
        if copy:
            return copy_weight(given[name], encoding_of(like), like)
        return share_weight(name, given[name], encoding_of(like), "the engine", like)

    return dataclasses.replace(old, leaves=jax.tree.leaves(with_weights(served, take)))


def float_copy(served: FlatModel) -> Any:
    """Returns a float module of the served values, in buffers of its own."""
    _check_room(served, "a float copy of the model takes")
    return snapshot(served.build(), served.dtype).build()


def _is_alike(new: Any, like: Any) -> bool:
    return not isinstance(like, Quantised) or encoding_of(new) == like.kind


def _turned_to_float(old: FlatModel, given: dict[str, Any]) -> FlatModel:
    _check_room(old, "the stored matrices cannot hold the new values, and as floats they take")

    def take(name: str, like: Any) -> Any:
        held = old.dtype if is_float_weight(like) else like.dtype
        if name not in given and encoding_of(like) == held:
            return like
        return copy_weight(given.get(name, like), held, like)

    set_form(served := with_weights(old.build(), take), WeightForm.FLOAT, old.dtype)
    return dataclasses.replace(FlatModel.of(served, old.dtype, WeightForm.FLOAT), ties=old.ties)


def _check_room(served: FlatModel, what: str) -> None:
    if served.form is WeightForm.FLOAT:
        return
    mesh = served.build().kv_spec.mesh
    if (needed := served.float_bytes() // devices(mesh)) > (free := free_memory(mesh)):
        raise ValueError(
            f"{what} {format_bytes(needed)}, but only {format_bytes(free)} is free: "
            "sleep() gives back the pools, and a mesh divides the weights"
        )


def _checked_module(model: Any, served: Any, copy: bool) -> Any:
    """Returns the model on the mesh of ``served``, or raises if their shapes or configs differ."""
    _check_module(model)
    ours, theirs = ({k: v.shape for k, v in _weights(x).items()} for x in (served, model))
    for name in ours | theirs:
        _check_shape(name, theirs.get(name), ours.get(name))
    model = _laid_out(model, served.kv_spec.mesh, copy)
    if any(getattr(model, x, None) != getattr(served, x, None) for x in ("kv_spec", "config")):
        raise ValueError("this model's config differs from the engine's: create a new LLM for it")
    return model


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
    return {x.name: x.value for x in leaves_of(tree) if not _is_random(x)}


def _is_random(leaf: Leaf) -> bool:
    is_key = isinstance(leaf.value, Array) and jnp.issubdtype(leaf.value.dtype, jax.dtypes.prng_key)
    return is_key or isinstance(leaf.variable, nnx.RngState)


def _ties(model: Any) -> tuple[tuple[str, ...], ...]:
    names = collections.defaultdict(list)
    for leaf in leaves_of(model):
        if leaf.variable is not None:
            names[id(leaf.variable), id(leaf.value)].append(leaf.name)
    return tuple(tuple(tied) for tied in names.values() if len(tied) > 1)


def _laid_out(model: Any, mesh: Mesh | None, copy: bool) -> Any:
    if not copy and dataclasses.replace(model.kv_spec, mesh=mesh) != model.kv_spec:
        raise needs_copy("the model is not laid out for the engine's mesh")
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
