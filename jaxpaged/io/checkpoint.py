"""Loads a checkpoint as it is published."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxpaged.dtypes import resolve_dtype
from jaxpaged.errors import CheckpointError
from jaxpaged.io.archive import MANIFEST
from jaxpaged.io.files import Files
from jaxpaged.io.safetensors_source import SafetensorsSource
from jaxpaged.io.saved_model import SavedModel
from jaxpaged.io.tensors import load_decoder
from jaxpaged.io.text_assets import read_text_assets
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import Decoder
from jaxpaged.models.families import parse_config

if TYPE_CHECKING:
    from jaxpaged.io.gguf_checkpoint import GGUFCheckpoint


def load_model(
    path: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    mesh: Mesh | None = None,
) -> Decoder:
    """The text model of a hub id, a folder or a GGUF file, with its tokenizer in ``.text``.

    ``dtype`` is float32 on a CPU and bfloat16 elsewhere, whatever the files store.
    ``overrides`` replaces values of config.json, such as ``{"sliding_window": 64}``.
    On a ``mesh``, each weight goes from the host straight into its shards.
    """
    dtype = resolve_dtype(dtype)
    _check_overrides(overrides)
    if stored := _open_saved(path, overrides) or _open_gguf(path, overrides):
        stored.config = stored.config.on_mesh(mesh)
        return stored.load(dtype)
    files = Files(path)
    config = _read_config(files, overrides).on_mesh(mesh)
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
    """What ``load_model(path).config`` would be. It reads only config.json or a GGUF header."""
    _check_overrides(overrides)
    stored = _open_saved(path, overrides) or _open_gguf(path, overrides)
    return stored.config if stored else _read_config(Files(path), overrides)


def _check_overrides(overrides: object) -> None:
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"overrides must be a dict of config values, not {overrides!r}")


def _open_saved(
    path: str | os.PathLike[str], overrides: Mapping[str, Any] | None
) -> SavedModel | None:
    """None if the path is not one that ``save_model`` wrote."""
    is_saved = os.path.isfile(Path(path).expanduser() / MANIFEST)
    return SavedModel(path, overrides or {}) if is_saved else None


def _open_gguf(
    path: str | os.PathLike[str], overrides: Mapping[str, Any] | None
) -> "GGUFCheckpoint | None":
    """None if the path does not name a GGUF file."""
    file = Path(path).expanduser()
    if file.suffix.lower() != ".gguf" or os.path.isdir(file):
        return None
    if not os.path.isfile(file):
        raise CheckpointError(f"there is no file {file}: check the path, or download it first")
    try:
        from jaxpaged.io.gguf_checkpoint import GGUFCheckpoint
    except ModuleNotFoundError as error:
        raise CheckpointError(
            f"reading {file} needs the {error.name} package: run pip install gguf"
        ) from error
    return GGUFCheckpoint(file, overrides or {})


def _read_config(files: Files, overrides: Mapping[str, Any] | None) -> ModelConfig:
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
