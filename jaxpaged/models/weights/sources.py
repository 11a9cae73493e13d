"""A module's parameters by name: where they come from, and how a mesh splits them."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxpaged.device.sharding import devices, place
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.weights.forms import Shape, WeightForm, check_not_cast, float_dtype
from pallas_kernels.formats.blocks import Matrix, Quantised, is_quantised

# A block's first matmuls split their outputs and its last its inputs, so it needs one sum.
# Further names in a path are those of a user's wrappers.
_AXES = {
    r"((q|q_b|k|v|gate|up)_proj|embed_tokens(_per_layer)?|lm_head)(\.\w+)*\.weight": 0,
    r"(o|down)_proj(\.\w+)*\.weight": 1,
    r"experts(\.\w+)+": 0,
}


@dataclasses.dataclass(frozen=True)
class Weights:
    """A source of parameters. ``weights / "mlp"`` is the part under that name.

    ``fetch(name, shape)`` gives one by its path, such as ``layers.0.mlp.up_proj.weight``.
    """

    fetch: Callable[[str, Shape], Matrix]
    mesh: Mesh | None = None
    prefix: str = ""
    form: WeightForm = WeightForm.FLOAT
    dtype: str | None = None  # Of the activations. The float form ignores it.

    def __truediv__(self, name: str | int) -> "Weights":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def axis(self, name: str, *shape: int) -> int | None:
        """Returns the axis along which the mesh splits this parameter, if any."""
        return split_axis(self.prefix + name, shape, self.mesh)

    def param(self, name: str, *shape: int) -> nnx.Param:
        return nnx.Param(self.fetch(self.prefix + name, shape))


class Leaf(NamedTuple):
    name: str  # Such as "layers.0.mlp.up_proj.weight".
    value: Any  # An array, or a `Quantised`.
    variable: nnx.Variable | None


def split_axis(name: str, shape: Shape, mesh: Mesh | None) -> int | None:
    """Returns the axis that the mesh splits, or None if the weight is replicated."""
    for pattern, axis in _AXES.items():
        if mesh is not None and re.search(rf"(^|\.){pattern}$", name):
            return None if shape[axis] % devices(mesh) else axis
    return None


def place_weight(name: str, values: Any, mesh: Mesh | None) -> Any:
    return jax.tree.map(lambda x: place(x, mesh, split_axis(name, x.shape, mesh)), values)


def named_weights(model: Any) -> dict[str, Any]:
    """Returns every parameter of a Flax module but its random state, by its path."""
    return {
        ".".join(map(str, path)): check_not_cast(value)
        for path, leaf in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
        for value in jax.tree.leaves(leaf, is_quantised)
    }


def leaves_of(tree: Any) -> list[Leaf]:
    """Returns the leaves of a module or a state. A variable with two names comes twice."""
    found = []
    for path, node in jax.tree.leaves_with_path(
        tree, lambda x: isinstance(x, nnx.Variable | Quantised)
    ):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        variable = node if isinstance(node, nnx.Variable) else None
        values = [*map(check_not_cast, jax.tree.leaves(node, is_quantised))]
        for index, value in enumerate(values):
            key = name if len(values) == 1 else f"{name}.{index}"
            found.append(Leaf(name=key, value=value, variable=variable))
    return found


def with_weights(model: Any, change: Callable[[str, Any], Any]) -> Any:
    """Returns a new module, with ``change(name, value)`` for each value."""
    values = [change(leaf.name, leaf.value) for leaf in leaves_of(model)]
    return jax.tree.unflatten(jax.tree.structure(model, is_quantised), values)


def norm_offset(name: str, config: ModelConfig) -> float:
    """Returns what is added to a vector before it multiplies, which is 0 for any but a norm's."""
    has_offset = name.endswith(".weight") and not name.endswith("linear_attn.norm.weight")
    return config.norm_offset if has_offset else 0.0


def random_weights(config: ModelConfig, seed: int, dtype: DTypeLike) -> Weights:
    """Returns random matrices, zero biases, and norms and scales that multiply by one."""
    # NumPy draws them, since JAX would compile a program for each shape.
    generator = np.random.default_rng(seed)

    def fetch(name: str, shape: Shape) -> Array:
        if name.endswith("bias"):
            values = np.zeros(shape, np.float32)
        elif len(shape) > 1:
            values = generator.standard_normal(shape, np.float32)
            values *= 0.02
        else:
            values = np.full(shape, 1 - norm_offset(name, config), np.float32)
        values = values.astype(float_dtype(name, dtype), copy=False)
        return place_weight(name, values, config.kv_spec.mesh)

    return Weights(fetch)
