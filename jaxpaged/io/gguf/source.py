"""A GGUF file's tensors, under the decoder's names and in its conventions."""

import itertools
import re

import gguf
import numpy as np

from jaxpaged.errors import CheckpointError
from jaxpaged.io.gguf.config import ROPE_DIVISORS
from jaxpaged.io.gguf.file import GGUFFile, Tensor
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import parameter_shapes
from jaxpaged.models.weights.encoding import Values, to_floats
from jaxpaged.models.weights.forms import Encoding, Shape
from pallas_kernels.formats.blocks import BlockType, Quantised, array_of

# The parameters that the package's table does not name, and the names that the converter gives.
_UNLISTED = {
    "layer_scalar": "layer_output_scale.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_INTERLEAVED = ("llama", "mistral3", "smollm3")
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
        self._interleaved = architecture in _INTERLEAVED
        names = _stored_names(architecture, config)
        self._stored = {name: _parts(stored, file) for name, stored in names.items()}
        used = list(itertools.chain(*self._stored.values()))
        for name in sorted(file.tensors.keys() - {ROPE_DIVISORS, *used}):
            if not _may_be_unused(name, config, first_layers):
                raise CheckpointError(
                    f"{file.name} has a tensor {name}, which this {architecture} model would not "
                    "use: check any overrides, or use a supported model"
                )
        for name in used:
            if name not in file.tensors:
                raise CheckpointError(
                    f"{file.name} has no tensor {name}: check any overrides, or download it again"
                )
        tensors = {name: [file.tensors[x] for x in parts] for name, parts in self._stored.items()}
        self.shapes = {name: _shape(parts, file) for name, parts in self._stored.items()}
        self.encodings = {name: _encoding(parts) for name, parts in tensors.items()}
        # The kinds of blocks that cannot stay as stored.
        self.widened_types = sorted(
            {file.tensors[x].type.name for x in used if file.tensors[x].is_widened}
        )
        if any(parts[0].encoding != parts[-1].encoding for parts in tensors.values()):
            self.widened_types.append("unmatched ffn_gate_exps and ffn_up_exps")

    def read(self, name: str, rows: slice) -> Values:
        if len(self._stored[name]) > 1:
            return self._read_joined(name, rows)
        [stored] = self._stored[name]
        if self._interleaved and (".q_proj." in name or ".k_proj." in name):
            return self._read_in_halves(stored, rows)
        values = self._file.read(stored, rows)
        # The converter has added Gemma 3's 1, which the decoder adds itself.
        return values - self._config.norm_offset if name.endswith("norm.weight") else values

    def _read_joined(self, name: str, rows: slice) -> Values:
        """Returns each expert's gate rows and then its up rows, from two tensors."""
        parts = [self._file.read(stored, rows) for stored in self._stored[name]]
        if isinstance(kind := self.encodings[name], BlockType):
            return Quantised(np.concatenate([*map(array_of, parts)], axis=1), kind)
        return np.concatenate([*map(to_floats, parts)], axis=1)

    def _read_in_halves(self, stored: str, rows: slice) -> Values:
        """Undoes the interleaving of each head's halves: rows 0, 4, 1, 5, 2, 6, 3, 7."""
        size = self._config.layers[0].head_dim
        start, stop = rows.start - rows.start % size, rows.stop + -rows.stop % size
        heads = self._file.read(stored, slice(start, stop))
        order = np.arange(len(heads)).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()
        return heads[order[rows.start - start : rows.stop - start]]


def _stored_names(architecture: str, config: ModelConfig) -> dict[str, str]:
    """Returns the file's name for each of the decoder's parameters."""
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], len(config.layers))
    names = {}
    for name in parameter_shapes(config):
        layer = _LAYER.fullmatch(name)
        if layer and layer[2] in _UNLISTED:
            names[name] = f"blk.{layer[1]}.{_UNLISTED[layer[2]]}"
        else:
            path = name if name.startswith("lm_head") else f"model.{name}"
            names[name] = table.get_name(path, try_suffixes=(".weight", ".bias")) or name
    return names


def _parts(stored: str, file: GGUFFile) -> tuple[str, ...]:
    """Returns the tensors of a parameter: experts' gate and up projections may be two."""
    if stored in file.tensors or "_gate_up_" not in stored:
        return (stored,)
    return stored.replace("_gate_up_", "_gate_"), stored.replace("_gate_up_", "_up_")


def _shape(parts: tuple[str, ...], file: GGUFFile) -> Shape:
    shape, other = file.tensors[parts[0]].shape, file.tensors[parts[-1]].shape
    if len(parts) == 1:
        return shape
    if shape != other or len(shape) != 3:
        raise CheckpointError(
            f"{' and '.join(parts)} of {file.name} have shapes {shape} and {other}, "
            "but need one shape of three axes: download it again"
        )
    return shape[0], 2 * shape[1], shape[2]


def _encoding(parts: list[Tensor]) -> Encoding:
    """Returns the parts' common encoding, or float32 if they differ."""
    return parts[0].encoding if parts[0].encoding == parts[-1].encoding else np.dtype(np.float32)


def _may_be_unused(name: str, config: ModelConfig, first_layers: bool) -> bool:
    if not (layer := _LAYER.fullmatch(name)):
        return False
    if (index := int(layer[1])) >= len(config.layers):
        return first_layers
    # Published files keep the K and V weights of layers that borrow another's cache.
    return config.layers[index].donor is not None and layer[2] in _KV
