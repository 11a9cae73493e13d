"""A GGUF file's tensors, under the decoder's names and in its conventions."""

import re
from typing import Any

import gguf
import jax
import numpy as np

from jaxpaged.errors import CheckpointError
from jaxpaged.io.gguf_config import ROPE_DIVISORS
from jaxpaged.io.gguf_file import GGUFFile
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import Decoder
from jaxpaged.models.weights import Shape, Weights

# The parameters that the package's table does not name, and the names that the converter gives.
_UNLISTED = {
    "layer_scalar": "layer_output_scale.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_LAYER = re.compile(r"(?:layers|blk)\.(\d{1,9})\.(.*)")
_KV = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")


class GGUFSource:
    """A ``TensorSource``. The file must hold the model's tensors and no others.

    With ``first_layers``, it may also hold more layers than the config has.
    """

    def __init__(self, file: GGUFFile, config: ModelConfig, first_layers: bool = False) -> None:
        self.name = file.name
        self._file, self._config = file, config
        architecture = file.metadata["general.architecture"]
        self._interleaved = architecture == "llama"
        self._stored = _stored_names(architecture, config)
        for name in sorted(file.tensors.keys() - {ROPE_DIVISORS, *self._stored.values()}):
            if not _is_spare(name, config, first_layers):
                raise CheckpointError(
                    f"{file.name} has a tensor {name}, which this {architecture} model would not "
                    "use: check any overrides, or use a supported model"
                )
        for name in self._stored.values():
            if name not in file.tensors:
                raise CheckpointError(
                    f"{file.name} has no tensor {name}: check any overrides, or download it again"
                )
        self.shapes = {name: file.tensors[stored].shape for name, stored in self._stored.items()}

    def read(self, name: str, rows: slice) -> np.ndarray:
        stored = self._stored[name]
        if self._interleaved and (".q_proj." in name or ".k_proj." in name):
            return self._read_in_halves(stored, rows)
        values = self._file.read(stored, rows)
        # The converter has added Gemma 3's 1, which the decoder adds itself.
        return values - self._config.norm_offset if name.endswith("norm.weight") else values

    def _read_in_halves(self, stored: str, rows: slice) -> np.ndarray:
        """A llama file interleaves the two halves of each head: rows 0, 4, 1, 5, 2, 6, 3, 7."""
        size = self._config.layers[0].head_dim
        start, stop = rows.start - rows.start % size, rows.stop + -rows.stop % size
        heads = self._file.read(stored, slice(start, stop))
        order = np.arange(len(heads)).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()
        return heads[order[rows.start - start : rows.stop - start]]


def _stored_names(architecture: str, config: ModelConfig) -> dict[str, str]:
    """The file's name for each of the decoder's parameters."""
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], len(config.layers))
    names = {}

    def note(name: str, shape: Shape) -> Any:
        layer = _LAYER.fullmatch(name)
        if layer and layer[2] in _UNLISTED:
            names[name] = f"blk.{layer[1]}.{_UNLISTED[layer[2]]}"
        else:
            path = name if name.startswith("lm_head") else f"model.{name}"
            names[name] = table.get_name(path, try_suffixes=(".weight", ".bias")) or name
        return jax.ShapeDtypeStruct(shape, np.float32)

    Decoder(config, Weights(note))
    return names


def _is_spare(name: str, config: ModelConfig, first_layers: bool) -> bool:
    if not (layer := _LAYER.fullmatch(name)):
        return False
    if (index := int(layer[1])) >= len(config.layers):
        return first_layers
    # Published files keep the K and V weights of layers that borrow another's cache.
    return config.layers[index].donor is not None and layer[2] in _KV
