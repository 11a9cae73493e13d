"""What each format of checkpoint provides, and how its weights reach the device."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpaged import activity
from jaxpaged.device.memory import format_bytes, free_memory
from jaxpaged.errors import CheckpointError
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import Decoder, parameter_shapes
from jaxpaged.models.footprint import device_bytes, way_to_fit
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights.encoding import Values, encode
from jaxpaged.models.weights.forms import Encoding, Shape, WeightForm
from jaxpaged.models.weights.sources import Weights, place_weight
from pallas_kernels.formats.blocks import Matrix

_ALIGNMENT = 64  # bytes; XLA on a CPU adopts a buffer so aligned, and copies any other
_ARENA = 2**25  # bytes
# A layer's tensor, as the decoder or a GGUF names it, and whether it makes keys or values.
_LAYER = re.compile(r"(?:layers|blk)\.(\d{1,9})\.(self_attn\.[kv]_|attn_(?:k|v|k_norm)\.weight$)?")


class Tensors(NamedTuple):
    """Open weights, under the decoder's names, such as ``layers.0.mlp.up_proj.weight``."""

    shapes: Mapping[str, Shape]
    encodings: Mapping[str, Encoding]  # The narrowest that holds each tensor's values.
    read: Callable[[str, slice], Values]  # Gives a range of the first axis, as blocks or floats.


class Checkpoint(Protocol):
    """An open checkpoint. Its config has been checked, and no weights have been read."""

    name: str
    config: ModelConfig

    def encodings(self) -> Mapping[str, Encoding]:
        """Returns how each parameter is stored, without downloading any weights."""

    def text(self) -> TextAssets: ...

    def tensors(self, form: WeightForm, untied: bool = False) -> Tensors:
        """Opens the weights. With ``untied``, the table will be read for the head too."""


class _Arena:
    """Packs tensors into large arrays, for which NumPy asks the system for huge pages.

    A CPU reads every weight at every step, and from those it reads a sixth faster.
    """

    _free = np.empty(0, np.uint8)

    def empty(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size + _ALIGNMENT > len(self._free):
            self._free = np.empty(max(size + _ALIGNMENT, _ARENA), np.uint8)
        tensor, self._free = np.split(self._free[-self._free.ctypes.data % _ALIGNMENT :], [size])
        return tensor.view(dtype).reshape(shape)


def load_decoder(
    checkpoint: Checkpoint, text: TextAssets, mesh: Mesh | None, dtype: np.dtype, form: WeightForm
) -> Decoder:
    """Checks every tensor's shape and that the model fits in memory, and then loads it."""
    config, stored = checkpoint.config.on_mesh(mesh), checkpoint.tensors(form)
    shapes, mesh, arena = parameter_shapes(config), config.kv_spec.mesh, _Arena()
    remedy = "check that the config, any overrides and the weights describe one model"
    for name, shape in shapes.items():
        if name not in stored.shapes:
            raise CheckpointError(f"{checkpoint.name} has no tensor {name}: {remedy}")
        if stored.shapes[name] != shape:
            raise CheckpointError(
                f"tensor {name} of {checkpoint.name} has shape {stored.shapes[name]}, "
                f"but the config implies {shape}: {remedy}"
            )
    needed, free = device_bytes(config, stored.encodings, dtype, form), free_memory(mesh)
    if needed > free:
        raise ValueError(
            f"{checkpoint.name} takes {format_bytes(needed)} with weights={form.value!r}, but only "
            f"{format_bytes(free)} is free: {way_to_fit(config, stored.encodings, dtype, free)}"
        )

    def fetch(name: str, shape: Shape) -> Matrix:
        # A mesh copies some tensors, and a shared arena would keep the originals alive.
        own = arena if mesh is None else _Arena()
        encoding = form.encoding(name, shape, stored.encodings[name], dtype)
        values = encode(functools.partial(stored.read, name), shape, encoding, own.empty)
        task.advance(values.size)
        # Without this wait, copies on the host would queue up.
        return jax.block_until_ready(place_weight(name, values, mesh))

    total = sum(map(math.prod, shapes.values()))
    with activity.doing("loading", total=total, unit="weight") as task:
        return Decoder(config, Weights(fetch, form=form, dtype=dtype.name), text)


def may_be_unused(name: str, config: ModelConfig, overrides: Mapping[str, object]) -> bool:
    """Returns whether a file may have this tensor although the model has no such parameter."""
    if not (layer := _LAYER.match(name)):
        return False
    if (index := int(layer[1])) >= len(config.layers):
        is_for_guesses = index < len(config.layers) + config.prediction_layers
        return is_for_guesses or "num_hidden_layers" in overrides
    # Published files keep the K and V weights of layers that borrow another's cache.
    return layer[2] is not None and config.layers[index].donor is not None
