"""Loads a GGUF file. Importing this module needs the ``gguf`` extra."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jax.typing import DTypeLike

from jaxpaged.errors import CheckpointError
from jaxpaged.io.gguf_config import config_values
from jaxpaged.io.gguf_file import GGUFFile
from jaxpaged.io.gguf_source import GGUFSource
from jaxpaged.io.gguf_text import read_gguf_text
from jaxpaged.io.tensors import load_decoder
from jaxpaged.io.text_assets import with_overrides
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import Decoder
from jaxpaged.models.families import parse_config


class GGUFCheckpoint:
    def __init__(self, path: Path, overrides: Mapping[str, Any]) -> None:
        self._file, self._overrides = GGUFFile(path), overrides
        with self._blaming_the_file():
            values = config_values(self._file)
            parse_config(values)
        # The file is sound by itself, so a fault here is the caller's.
        self.config: ModelConfig = parse_config(values, overrides)

    def load(self, dtype: DTypeLike) -> Decoder:
        source = GGUFSource(self._file, self.config, "num_hidden_layers" in self._overrides)
        with self._blaming_the_file():
            text = read_gguf_text(self._file.metadata)
        return load_decoder(self.config, source, with_overrides(text, self._overrides), dtype)

    @contextlib.contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise CheckpointError(
                f"cannot run {self._file.name}: {error}; use a supported model, "
                "or its safetensors checkpoint"
            ) from None
