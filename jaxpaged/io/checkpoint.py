"""Loads a checkpoint as it is published."""

import os
from collections.abc import Mapping
from typing import Any

from jax.typing import DTypeLike

from jaxpaged.dtypes import resolve_dtype
from jaxpaged.errors import CheckpointError
from jaxpaged.io.files import Files
from jaxpaged.io.safetensors_source import SafetensorsSource
from jaxpaged.io.tensors import load_decoder
from jaxpaged.io.text_assets import read_text_assets
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import Decoder
from jaxpaged.models.families import parse_config


def load_model(
    path: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Decoder:
    """The text model of a hub id or a folder, with its tokenizer and end tokens in ``.text``.

    ``dtype`` is float32 on a CPU and bfloat16 elsewhere, whatever the files store.
    ``overrides`` replaces values of config.json, such as ``{"sliding_window": 64}``.
    """
    dtype = resolve_dtype(dtype)
    files = Files(path)
    config = _read_config(files, overrides)
    if scheme := files.json("config.json").get("quantization_config"):
        method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
        raise CheckpointError(
            f"{files.name} is quantised as {method!r}, says its quantization_config: "
            "use the model's bfloat16, float16 or float32 checkpoint"
        )
    text = read_text_assets(files, overrides or {})
    source = SafetensorsSource(files)
    depth = len(config.layers)
    is_deeper = f"layers.{depth}.input_layernorm.weight" in source.shapes
    if is_deeper and "num_hidden_layers" not in (overrides or {}):
        raise CheckpointError(
            f"{files.name} has weights for more layers than the {depth} of its config: "
            "correct num_hidden_layers, or override it to run only the first layers"
        )
    return load_decoder(config, source, text, dtype)


def load_config(
    path: str | os.PathLike[str], *, overrides: Mapping[str, Any] | None = None
) -> ModelConfig:
    """What ``load_model(path).config`` would be. It reads config.json and nothing else."""
    return _read_config(Files(path), overrides)


def _read_config(files: Files, overrides: Mapping[str, Any] | None) -> ModelConfig:
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"overrides must be a dict of config values, not {overrides!r}")
    files.require("config.json")
    raw = files.json("config.json")
    try:
        return parse_config(raw, overrides)
    except ValueError:
        # If the file is sound by itself, then the fault is the caller's.
        try:
            parse_config(raw)
        except ValueError as error:
            raise CheckpointError(
                f"cannot run {files.name}: in config.json, {error}; "
                "correct the file or use a supported model"
            ) from None
        raise
