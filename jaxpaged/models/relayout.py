"""Changes the mesh or the form of a module's weights, and keeps a user's changes to it."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxpaged.device.sharding import replicated, to_host
from jaxpaged.models.decoder import Decoder
from jaxpaged.models.experts import Experts
from jaxpaged.models.layers import Embedding, Linear
from jaxpaged.models.weights.forms import WeightForm
from jaxpaged.models.weights.sources import place_weight, split_axis, with_weights

MatrixLayer = Linear | Embedding | Experts


def on_mesh(model: Any, mesh: Mesh | None) -> Any:
    """Returns the model laid out for ``mesh``. A user's own layers are replicated."""
    if dataclasses.replace(model.kv_spec, mesh=mesh) == model.kv_spec:
        return model
    if not isinstance(model, Decoder):
        raise ValueError("a model of your own lays itself out: give the mesh to its KVSpec")
    config, split = model.config.on_mesh(mesh), matrix_names(model)
    mesh = config.kv_spec.mesh

    def move(name: str, x: Any) -> Any:
        if name in split:
            return place_weight(name, jax.tree.map(to_host, x), mesh)
        if not isinstance(x, jax.Array):
            return x
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return replicated(x, mesh) if mesh else jax.device_put(x, jax.local_devices()[0])
        return place_weight("", to_host(x), mesh)

    moved = with_weights(model, move)
    moved.config = nnx.static(config)
    for prefix, layer in _modules(moved, MatrixLayer):
        name = layer.MATRICES[0]
        layer.mesh = mesh
        layer.axis = split_axis(prefix + name, getattr(layer, name).shape, mesh)
    return moved


def set_form(model: Any, form: WeightForm, dtype: np.dtype) -> None:
    """Tells the built-in modules within ``model`` what form their matrices have been given."""
    for decoder in decoders_in(model):
        decoder.form = form
    for _, embedding in _modules(model, Embedding):
        embedding.widens_to = None if form is WeightForm.FLOAT else dtype.name


def matrix_names(model: Any) -> set[str]:
    """Returns the matrices that built-in layers read, which may have any encoding."""
    return {prefix + name for prefix, x in _modules(model, MatrixLayer) for name in x.MATRICES}


def decoders_in(model: Any) -> list[Decoder]:
    return [decoder for _, decoder in _modules(model, Decoder)]


def _modules(model: Any, kind: Any) -> list[tuple[str, Any]]:
    """Returns the modules of one kind, each after the prefix of its weights' names."""
    found = ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, kind))
    return [("".join(f"{part}." for part in path), node) for path, node in found]
