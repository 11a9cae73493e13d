"""Opens a checkpoint in the layout of transformers: config.json and safetensors."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf.files import Files, blaming
from jaxpaged.io.hf.fused_experts import MATRIX, with_decoder_layout
from jaxpaged.io.hf.gguf_names import check_not_only_ggufs
from jaxpaged.io.hf.source import HEAD, INDEX, SafetensorsSource, needs_download, weight_map
from jaxpaged.io.hf.text import read_text_assets
from jaxpaged.io.tensors import Tensors
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import parameter_shapes
from jaxpaged.models.families import parse_config
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights.forms import Encoding, WeightForm
from jaxpaged.warning import warn
from pallas_kernels.formats.blocks import BlockType

_TIED = "tie_word_embeddings"


class SafetensorsCheckpoint:
    """The ``Checkpoint`` of a folder or a hub repository of safetensors."""

    def __init__(self, files: Files, overrides: Mapping[str, Any], may_download: bool) -> None:
        self.name, self._files = files.name, files
        self._first_layers = "num_hidden_layers" in overrides
        if not files.find("config.json"):
            check_not_only_ggufs(files)
        files.require("config.json")
        self._raw = files.json("config.json")
        self.config = self._parse_config(overrides)
        scheme = self._raw.get("quantization_config")
        method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
        self._has_mxfp4 = method == "mxfp4" and self.config.clamping is not None
        if scheme and not self._has_mxfp4:
            raise CheckpointError(
                f"{files.name} is quantised as {method!r}, says its quantization_config: "
                "use the model's bfloat16, float16 or float32 checkpoint"
            )
        if self.config.tied_embeddings and _TIED not in overrides and self._has_head(may_download):
            if self._raw.get(_TIED):  # Otherwise it was tied only by default, as Mistral Small is.
                warn(
                    f"{self.name} has an {HEAD} unlike its embeddings, which is used although its "
                    f"config ties the two: set {_TIED} to false there"
                )
            self.config = self._parse_config({**overrides, _TIED: False})

    def encodings(self) -> dict[str, Encoding]:
        """Returns the config's dtype for every parameter, as the weights may not be here."""
        values = self._raw | (self._raw.get("text_config") or {})
        named = values.get("dtype") or values.get("torch_dtype")
        named = named or self._raw.get("dtype") or self._raw.get("torch_dtype")
        dtype = jnp.dtype(named if named in ("bfloat16", "float16") else np.float32)
        return {
            name: BlockType.MXFP4 if self._has_mxfp4 and MATRIX.fullmatch(name) else dtype
            for name in parameter_shapes(self.config)
        }

    def text(self) -> TextAssets:
        return read_text_assets(self._files)

    def tensors(self, form: WeightForm, untied: bool = False) -> Tensors:
        tensors = self._source.tensors(self.config.tied_embeddings)
        if self.config.clamping:
            tensors = with_decoder_layout(tensors, self._source.stored)
        depth = len(self.config.layers)
        has_more = f"layers.{depth}.input_layernorm.weight" in tensors.shapes
        # A prediction layer is known by its own tensor, since configs often miscount those.
        only_guesses = f"layers.{depth}.eh_proj.weight" in tensors.shapes
        if has_more and not only_guesses and not self._first_layers:
            raise CheckpointError(
                f"{self.name} has weights for more layers than the {depth} of its config: "
                "correct num_hidden_layers, or override it to run only the first layers"
            )
        return tensors

    @functools.cached_property
    def _source(self) -> SafetensorsSource:
        return SafetensorsSource(self._files, self.config.own_name)

    def _has_head(self, may_download: bool) -> bool:
        if needs_download(self._files):
            if may_download:
                return self._source.has_own_head()
            # A multimodal model is tied by default, even one that was trained with its own head.
            is_default = "text_config" in self._raw and _TIED not in self._raw
            listed = weight_map(self._files) if is_default and self._files.find(INDEX) else ()
            return any(key.endswith(HEAD) for key in listed)
        try:
            source = self._source
        except CheckpointError:  # A config needs no weights, and `tensors` raises this again.
            return False
        return source.has_own_head()

    def _parse_config(self, overrides: Mapping[str, Any]) -> ModelConfig:
        try:
            return parse_config(self._raw, overrides)
        except ValueError:
            check_not_only_ggufs(self._files)  # Such a repository may have a stub of a config.
            remedy = "correct the file or use a supported model"
            with blaming(f"cannot run the config.json of {self.name}", remedy):
                parse_config(self._raw)
            raise  # The file is sound by itself, so the fault is the caller's.
