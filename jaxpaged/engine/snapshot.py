"""The engine's own copy of a model's weights, which training cannot change or donate away."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxpaged.cache.spec import KVSpec
from jaxpaged.engine.programs import FlatModel
from jaxpaged.models.decoder import on_mesh
from jaxpaged.models.weights import named_weights


def snapshot(model: Any, dtype: np.dtype, mesh: Mesh | None = None) -> FlatModel:
    _check_module(model)
    model = model if mesh is None else on_mesh(model, mesh)

    def copy(x: jax.Array) -> jax.Array:
        return jnp.array(x, dtype if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype, copy=True)

    return FlatModel.of(jax.tree.map(copy, model))


def snapshot_like(model: Any, old: FlatModel) -> FlatModel:
    """``model``'s weights with the tree, dtypes and places of ``old``, so nothing recompiles."""
    _check_module(model)
    served = old.build()
    ours, theirs = ({k: v.shape for k, v in named_weights(x).items()} for x in (served, model))
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise ValueError(
                f"weight {name} has shape {theirs.get(name)}, not {ours.get(name)}: "
                "create a new LLM for another architecture"
            )
    model = on_mesh(model, served.kv_spec.mesh)
    if any(getattr(model, x, None) != getattr(served, x, None) for x in ("kv_spec", "config")):
        raise ValueError("this model's config differs from the engine's: create a new LLM for it")

    def copy(new: jax.Array, like: jax.Array) -> jax.Array:
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
            return like
        if like.committed:
            return jax.device_put(new.astype(like.dtype), like.sharding, may_alias=False)
        pinned = getattr(new, "committed", False)  # Which `jit` would take for another signature.
        return jax.device_put(
            (np.array(new) if pinned else new).astype(like.dtype), may_alias=False
        )

    return FlatModel(list(map(copy, jax.tree.leaves(model), old.leaves)), old.structure)


def _check_module(model: Any) -> None:
    if not isinstance(getattr(model, "kv_spec", None), KVSpec):
        raise TypeError(f"a model must be a Flax module with a kv_spec, not {type(model).__name__}")
