"""Moves a model's weights from any source of tensors to the device, one at a time."""

import math
from typing import Protocol

import numpy as np
from jax import Array
from jax.typing import DTypeLike
from tqdm import tqdm

from jaxpaged.errors import CheckpointError
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import Decoder
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights import Shape, Weights, place_weight

_SLAB = 2**23  # elements read and converted at once
_ALIGNMENT = 64  # bytes; XLA on a CPU adopts a buffer so aligned, and copies any other


class TensorSource(Protocol):
    """Tensors under the decoder's parameter paths, such as ``layers.0.mlp.up_proj.weight``."""

    name: str
    shapes: dict[str, Shape]

    def read(self, name: str, rows: slice) -> np.ndarray:
        """A range of the first axis, in any floating-point dtype."""


def load_decoder(
    config: ModelConfig, source: TensorSource, text: TextAssets, dtype: DTypeLike
) -> Decoder:
    total = sum(map(math.prod, source.shapes.values()))
    # disable=None hides the bar where there is no terminal.
    with tqdm(
        desc="Loading", total=total, unit="", unit_scale=True, delay=3, leave=False, disable=None
    ) as progress:

        def fetch(name: str, shape: Shape) -> Array:
            _check(source, name, shape)
            tensor = place_weight(name, _read(source, name, np.dtype(dtype)), config.kv_spec.mesh)
            progress.update(tensor.size)
            return tensor.block_until_ready()  # or host copies would queue up

        return Decoder(config, Weights(fetch), text)


def _check(source: TensorSource, name: str, shape: Shape) -> None:
    remedy = "check that the config, any overrides and the weights describe one model"
    if name not in source.shapes:
        raise CheckpointError(f"{source.name} has no tensor {name}: {remedy}")
    if source.shapes[name] != shape:
        raise CheckpointError(
            f"tensor {name} of {source.name} has shape {source.shapes[name]}, "
            f"but the config implies {shape}: {remedy}"
        )


def _read(source: TensorSource, name: str, dtype: np.dtype) -> np.ndarray:
    shape = source.shapes[name]
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    tensor = buffer[-buffer.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
    step = max(1, _SLAB // math.prod(shape[1:]))
    for start in range(0, shape[0], step):
        rows = slice(start, min(start + step, shape[0]))
        tensor[rows] = source.read(name, rows)
    return tensor
