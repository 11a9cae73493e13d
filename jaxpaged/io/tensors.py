"""Moves a model's weights from any source of tensors to the device, one at a time."""

import functools
import math
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxpaged import activity
from jaxpaged.errors import CheckpointError
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import Decoder, parameter_shapes
from jaxpaged.models.footprint import check_fits
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights.encoding import Values, encode
from jaxpaged.models.weights.forms import Encoding, Shape, WeightForm
from jaxpaged.models.weights.sources import Weights, place_weight
from pallas_kernels.formats.blocks import Matrix

_ALIGNMENT = 64  # bytes; XLA on a CPU adopts a buffer so aligned, and copies any other
_ARENA = 2**25  # bytes


class TensorSource(Protocol):
    """Tensors under the decoder's parameter paths, such as ``layers.0.mlp.up_proj.weight``."""

    name: str
    shapes: dict[str, Shape]
    encodings: dict[str, Encoding]  # The narrowest that holds each tensor's values.

    def read(self, name: str, rows: slice) -> Values:
        """Returns a range of the first axis, as quantised blocks or as floats."""


class _Arena:
    """Packs tensors into large arrays, for which NumPy asks the system for huge pages.

    A CPU reads every weight at every step, and from those it reads a sixth faster.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def empty(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size + _ALIGNMENT > len(self._free):
            self._free = np.empty(max(size + _ALIGNMENT, _ARENA), np.uint8)
        tensor, self._free = np.split(self._free[-self._free.ctypes.data % _ALIGNMENT :], [size])
        return tensor.view(dtype).reshape(shape)


def load_decoder(
    config: ModelConfig, source: TensorSource, text: TextAssets, dtype: DTypeLike, form: WeightForm
) -> Decoder:
    """Checks every tensor's shape and that the model fits in memory, and then loads it."""
    shapes, mesh, arena = parameter_shapes(config), config.kv_spec.mesh, _Arena()
    for name, shape in shapes.items():
        _check(source, name, shape)
    check_fits(source.name, config, source.encodings, dtype, form)
    total = sum(map(math.prod, shapes.values()))
    with activity.doing("loading", total=total, unit="weight") as task:

        def fetch(name: str, shape: Shape) -> Matrix:
            # A mesh copies some tensors, and a shared arena would keep the originals alive.
            own = arena if mesh is None else _Arena()
            encoding = form.encoding(name, shape, source.encodings[name], dtype)
            values = encode(functools.partial(source.read, name), shape, encoding, own.empty)
            task.advance(values.size)
            # Waits, or host copies would queue up.
            return jax.block_until_ready(place_weight(name, values, mesh))

        widens_to = None if form is WeightForm.FLOAT else jnp.dtype(dtype).name
        return Decoder(config, Weights(fetch, form=form, dtype=widens_to), text)


def _check(source: TensorSource, name: str, shape: Shape) -> None:
    remedy = "check that the config, any overrides and the weights describe one model"
    if name not in source.shapes:
        raise CheckpointError(f"{source.name} has no tensor {name}: {remedy}")
    if source.shapes[name] != shape:
        raise CheckpointError(
            f"tensor {name} of {source.name} has shape {source.shapes[name]}, "
            f"but the config implies {shape}: {remedy}"
        )
