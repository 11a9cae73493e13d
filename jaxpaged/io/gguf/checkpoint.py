"""Opens a GGUF file. Importing this module needs the ``gguf`` extra."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxpaged.errors import CheckpointError
from jaxpaged.io.gguf.config import config_values
from jaxpaged.io.gguf.file import GGUFFile
from jaxpaged.io.gguf.source import GGUFSource
from jaxpaged.io.gguf.text import read_gguf_text
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.families import parse_config
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights.forms import Encoding, WeightForm
from jaxpaged.warning import warn


class GGUFCheckpoint:
    """The ``Checkpoint`` of a GGUF file."""

    def __init__(self, path: Path, overrides: Mapping[str, Any]) -> None:
        self.name, self._file = str(path), GGUFFile(path)
        self._first_layers = "num_hidden_layers" in overrides
        with self._blaming_the_file():
            values = config_values(self._file)
            parse_config(values)
        # The file is sound by itself, so a fault here is the caller's.
        self.config: ModelConfig = parse_config(values, overrides)

    def encodings(self) -> dict[str, Encoding]:
        return GGUFSource(self._file, self.config, self._first_layers).encodings

    def text(self) -> TextAssets:
        with self._blaming_the_file():
            return read_gguf_text(self._file.metadata)

    def tensors(self, form: WeightForm, reread: Collection[str] = ()) -> GGUFSource:
        source = GGUFSource(self._file, self.config, self._first_layers)
        if source.widened_types and form is WeightForm.STORED:
            warn(
                f"{source.name} has {' and '.join(source.widened_types)} blocks, which are widened "
                "at load: to save memory, pass weights='int8' or use a Q4_K_M or IQ4_XS file"
            )
        return source

    @contextlib.contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise CheckpointError(
                f"cannot run {self._file.name}: {error}; use a supported model, "
                "or its safetensors checkpoint"
            ) from None
