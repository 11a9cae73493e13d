"""Where a module under construction gets its parameters: a checkpoint, or a random draw."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxpaged.models.config import ModelConfig
from jaxpaged.models.layout import split_axis
from jaxpaged.sharding import place

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Weights:
    """``fetch(name, shape)`` gives a parameter by its path, like ``layers.0.mlp.up_proj.weight``.

    ``weights / "mlp"`` is the part under that name.
    """

    fetch: Callable[[str, Shape], Array]
    mesh: Mesh | None = None
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return Weights(self.fetch, self.mesh, f"{self.prefix}{name}.")

    def axis(self, name: str, *shape: int) -> int | None:
        """The axis along which the mesh splits this parameter, if any."""
        return split_axis(self.prefix + name, shape, self.mesh)

    def param(self, name: str, *shape: int) -> nnx.Param:
        return nnx.Param(self.fetch(self.prefix + name, shape))


def place_weight(name: str, values: np.ndarray, mesh: Mesh | None) -> Array:
    return place(values, mesh, split_axis(name, values.shape, mesh))


def named_weights(model: Any) -> dict[str, Array]:
    """Every array of a Flax module but its random state, by its path."""
    return {
        ".".join(map(str, path)): array
        for path, leaf in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
        for array in jax.tree.leaves(leaf)
    }


def random_weights(config: ModelConfig, seed: int, dtype: DTypeLike) -> Weights:
    """Matrices of deviation 0.02, zero biases, and norms and scales that multiply by one."""
    # NumPy draws them, since JAX would compile a program for each shape.
    generator = np.random.default_rng(seed)

    def fetch(name: str, shape: Shape) -> Array:
        if len(shape) > 1:
            values = generator.standard_normal(shape, np.float32)
            values *= 0.02
        elif name.endswith(".bias"):
            values = np.zeros(shape, np.float32)
        else:
            offset = config.norm_offset if name.endswith(".weight") else 0
            values = np.full(shape, 1 - offset, np.float32)
        return place_weight(name, values.astype(dtype, copy=False), config.kv_spec.mesh)

    return Weights(fetch)
