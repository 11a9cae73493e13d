"""Opens a checkpoint in the layout of transformers: config.json and safetensors."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf import gguf_names
from jaxpaged.io.hf.files import Files
from jaxpaged.io.hf.source import HEAD, SafetensorsSource, index_lists_head, needs_download
from jaxpaged.io.hf.text import read_text_assets
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import parameter_shapes
from jaxpaged.models.families import parse_config
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights.forms import Encoding, WeightForm
from jaxpaged.warning import warn

_TIED = "tie_word_embeddings"


class SafetensorsCheckpoint:
    """The ``Checkpoint`` of a folder or a hub repository of safetensors."""

    def __init__(self, files: Files, overrides: Mapping[str, Any], may_download: bool) -> None:
        self.name, self._files = files.name, files
        self._source: SafetensorsSource | None = None
        self._first_layers = "num_hidden_layers" in overrides
        with self._offering_ggufs():
            files.require("config.json")
            self._raw = files.json("config.json")
            self.config = self._parse_config(overrides)
        if scheme := self._raw.get("quantization_config"):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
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
        return dict.fromkeys(parameter_shapes(self.config), dtype)

    def text(self) -> TextAssets:
        return read_text_assets(self._files, {})

    def tensors(self, form: WeightForm, reread: Collection[str] = ()) -> SafetensorsSource:
        source = self._open_weights()
        if self.config.tied_embeddings:
            source.tie()
        depth = len(self.config.layers)
        if f"layers.{depth}.input_layernorm.weight" in source.shapes and not self._first_layers:
            raise CheckpointError(
                f"{self.name} has weights for more layers than the {depth} of its config: "
                "correct num_hidden_layers, or override it to run only the first layers"
            )
        return source

    def _open_weights(self) -> SafetensorsSource:
        with self._offering_ggufs():
            self._source = self._source or SafetensorsSource(self._files)
        return self._source

    def _has_head(self, may_download: bool) -> bool:
        if needs_download(self._files):
            if may_download:
                return self._open_weights().has_own_head()
            # A multimodal model is tied by default, even one that was trained with its own head.
            is_default = "text_config" in self._raw and _TIED not in self._raw
            return is_default and index_lists_head(self._files)
        try:
            source = self._open_weights()
        except CheckpointError:  # A config needs no weights, and `tensors` raises this again.
            return False
        return source.has_own_head()

    def _parse_config(self, overrides: Mapping[str, Any]) -> ModelConfig:
        try:
            return parse_config(self._raw, overrides)
        except ValueError:
            # If the file is sound by itself, then the fault is the caller's.
            try:
                parse_config(self._raw)
            except ValueError as error:
                raise CheckpointError(
                    f"cannot run {self.name}: in config.json, {error}; "
                    "correct the file or use a supported model"
                ) from None
            raise

    @contextlib.contextmanager
    def _offering_ggufs(self) -> Iterator[None]:
        """Replaces an error by a list of tags, if the repository has only GGUF files."""
        try:
            yield
        except CheckpointError as error:
            names = (self._files.hub and self._files.hub.listing) or []
            if gguf_names.models(names) and not any(x.endswith(".safetensors") for x in names):
                raise gguf_names.choice_needed(self.name, names) from error
            raise
