"""A built-in model's weights, config and tokenizer, stored through Orbax."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import psutil
from jax.typing import DTypeLike

from jaxpaged.io.archive import damaged, open_archive, write_archive
from jaxpaged.io.tensors import load_decoder
from jaxpaged.io.text_assets import with_overrides
from jaxpaged.io.tokenizer import Tokenizer
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import Decoder
from jaxpaged.models.families import parse_config
from jaxpaged.models.text import TextAssets
from jaxpaged.models.weights import Shape, named_weights
from jaxpaged.sharding import to_host


def save_model(model: Decoder, path: str | os.PathLike[str]) -> None:
    """Writes a folder that ``load_model`` reads. An earlier save there is replaced atomically."""
    if not isinstance(model, Decoder):
        raise TypeError(
            "save_model stores the built-in families: use Orbax for a model of your own"
        )
    config, text = json.loads(model.config.source or "{}"), model.text
    if not config or parse_config(config) != model.config.on_mesh(None):
        raise ValueError("this config was edited by hand, so it cannot be saved: use overrides")
    parts = ("definition", "special_tokens", "chat_template")
    contents = {
        "config": config,
        "tokenizer": text.tokenizer and {name: getattr(text.tokenizer, name) for name in parts},
        "end_tokens": sorted(text.end_tokens),
        "sampling_defaults": text.sampling_defaults,
    }
    weights = {name: to_host(array) for name, array in named_weights(model).items()}
    write_archive(path, "model", contents, weights, model.kv_spec.mesh)


class SavedModel:
    def __init__(self, path: str | os.PathLike[str], overrides: Mapping[str, Any]) -> None:
        self._archive, self._overrides = open_archive(path, "model"), overrides
        contents = self._archive.contents
        try:
            parse_config(contents["config"])
            tokenizer = contents["tokenizer"] and Tokenizer(**contents["tokenizer"])
            ends = frozenset(contents["end_tokens"])
            self._text = TextAssets(tokenizer, ends, contents["sampling_defaults"])
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(self._archive.folder, error) from error
        self.config: ModelConfig = parse_config(contents["config"], overrides)

    def load(self, dtype: DTypeLike) -> Decoder:
        arrays = self._archive.arrays(psutil.virtual_memory().available)
        source = _Source(str(self._archive.folder), {k: v.shape for k, v in arrays.items()}, arrays)
        return load_decoder(self.config, source, with_overrides(self._text, self._overrides), dtype)


@dataclasses.dataclass
class _Source:
    name: str
    shapes: dict[str, Shape]
    arrays: dict[str, np.ndarray]

    def read(self, name: str, rows: slice) -> np.ndarray:
        """Lets go of each array with its last rows, so that the weights are never held twice."""
        last = rows.stop >= self.shapes[name][0]
        return (self.arrays.pop(name) if last else self.arrays[name])[rows]
