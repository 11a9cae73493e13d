"""A GGUF file as a checkpoint, with its tensors under the decoder's names and conventions."""

import functools
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jaxpaged.errors import CheckpointError
from jaxpaged.io.gguf.config import ROPE_DIVISORS, config_values
from jaxpaged.io.gguf.file import GGUFFile
from jaxpaged.io.gguf.text import read_gguf_text
from jaxpaged.io.hf.files import blaming
from jaxpaged.io.hf.source import FLOATS
from jaxpaged.io.tensors import Tensors, may_be_unused
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import parameter_shapes
from jaxpaged.models.families import parse_config
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights.encoding import Values, to_floats
from jaxpaged.models.weights.forms import Encoding, Shape, WeightForm
from jaxpaged.warning import warn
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
_LAYER = re.compile(r"layers\.(\d+)\.(.*)")
_UNSUPPORTED = "use a supported model, or its safetensors checkpoint"


class GGUFCheckpoint:
    """The ``Checkpoint`` of a GGUF file, which must hold the model's tensors and no others."""

    def __init__(self, path: Path, overrides: Mapping[str, Any]) -> None:
        self.name, self._file, self._overrides = str(path), GGUFFile(path), overrides
        with blaming(f"cannot run {path}", _UNSUPPORTED):
            values = config_values(self._file)
            parse_config(values)
        # The file is sound by itself, so a fault here is the caller's.
        self.config: ModelConfig = parse_config(values, overrides)
        self._architecture = self._file.metadata["general.architecture"]

    def encodings(self) -> dict[str, Encoding]:
        return {name: self._encoding(name) for name in self._parts}

    def text(self) -> TextAssets:
        with blaming(f"cannot run {self.name}", _UNSUPPORTED):
            return read_gguf_text(self._file.metadata)

    def tensors(self, form: WeightForm, untied: bool = False) -> Tensors:
        shapes = {name: self._shape(*parts) for name, parts in self._parts.items()}
        stored = [[self._file.tensors[x] for x in parts] for parts in self._parts.values()]
        types = {x.type.name for parts in stored for x in parts}
        dequantized = sorted(types - {*FLOATS, *BlockType.__members__})  # No kernel reads these.
        if any(parts[0].encoding != parts[-1].encoding for parts in stored):
            dequantized.append("unmatched ffn_gate_exps and ffn_up_exps")
        if dequantized and form is WeightForm.STORED:
            warn(
                f"{self.name} has {' and '.join(dequantized)} blocks, which load as floats: "
                "to save memory, pass weights='int8' or use a Q4_K_M or IQ4_XS file"
            )
        return Tensors(shapes=shapes, encodings=self.encodings(), read=self._read)

    @functools.cached_property
    def _parts(self) -> dict[str, list[str]]:
        """The file's tensors for each parameter. Experts' gate and up projections may be two."""
        parts, present = {}, self._file.tensors.keys()
        for name, stored in _stored_names(self._architecture, self.config).items():
            halves = [stored.replace("_gate_up_", half) for half in ("_gate_", "_up_")]
            parts[name] = halves if "_gate_up_" in stored and stored not in present else [stored]
        used = set(itertools.chain(*parts.values()))
        for name in sorted(present - used - {ROPE_DIVISORS}):
            if not may_be_unused(name, self.config, self._overrides):
                raise CheckpointError(
                    f"{self.name} has a tensor {name}, which this {self._architecture} model "
                    "would not use: check any overrides, or use a supported model"
                )
        if missing := min(used - present, default=None):
            raise CheckpointError(
                f"{self.name} has no tensor {missing}: check any overrides, or download it again"
            )
        return parts

    def _shape(self, first: str, second: str | None = None) -> Shape:
        shape = self._file.tensors[first].shape
        if second is None:
            return shape
        if shape != (other := self._file.tensors[second].shape) or len(shape) != 3:
            raise CheckpointError(
                f"{first} and {second} of {self.name} have shapes {shape} and {other}, "
                "but need one shape of three axes: download it again"
            )
        return shape[0], 2 * shape[1], shape[2]

    def _encoding(self, name: str) -> Encoding:
        """Returns the common encoding of a parameter's parts, or float32 if they differ."""
        encodings = {self._file.tensors[x].encoding for x in self._parts[name]}
        return encodings.pop() if len(encodings) == 1 else np.dtype(np.float32)

    def _read(self, name: str, rows: slice) -> Values:
        if self._architecture in _INTERLEAVED and (".q_proj." in name or ".k_proj." in name):
            return self._read_in_halves(self._parts[name][0], rows)
        parts = [self._file.read(stored, rows) for stored in self._parts[name]]
        if len(parts) == 1:
            # The converter has added Gemma 3's 1, which the decoder adds itself.
            return parts[0] - self.config.norm_offset if name.endswith("norm.weight") else parts[0]
        # Each expert has its gate's rows, and then its up projection's.
        if isinstance(kind := self._encoding(name), BlockType):
            return Quantised(np.concatenate([*map(array_of, parts)], axis=1), kind)
        return np.concatenate([*map(to_floats, parts)], axis=1)

    def _read_in_halves(self, stored: str, rows: slice) -> Values:
        """Undoes the interleaving of each head's halves: rows 0, 4, 1, 5, 2, 6, 3, 7."""
        size = self.config.layers[0].head_dim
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
