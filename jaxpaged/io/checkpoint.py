"""Opens a checkpoint of any format, and loads its model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxpaged import validate
from jaxpaged.device.dtypes import resolve_dtype
from jaxpaged.device.forks import check_not_forked
from jaxpaged.errors import CheckpointError
from jaxpaged.io.hf import gguf_names
from jaxpaged.io.hf.checkpoint import SafetensorsCheckpoint
from jaxpaged.io.hf.files import Files, blaming
from jaxpaged.io.hf.text import with_overrides
from jaxpaged.io.lora.adapter import Adapter, adapter_inside, is_adapter
from jaxpaged.io.lora.merge import MergedCheckpoint
from jaxpaged.io.saved.archive import MANIFEST, despite_savers
from jaxpaged.io.saved.model import SavedModel
from jaxpaged.io.tensors import Checkpoint, load_decoder
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import Decoder
from jaxpaged.models.weights.forms import WeightForm
from jaxpaged.progress import Progress

Location = str | os.PathLike[str]


@Progress().showing()
@despite_savers
def load_model(
    path: Location,
    *,
    dtype: DTypeLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    mesh: Mesh | None = None,
    weights: str = "float",
    revision: str | None = None,
    adapter: Location | None = None,
) -> Decoder:
    """Loads a checkpoint's text model as a Flax module, with its tokenizer in ``.text``.

    Args:
        path: A hub id, a folder, a ``.gguf`` file, or a PEFT LoRA, which is merged into the base
            that it names. A GGUF on the hub is ``"owner/repo:Q4_K_M"`` or
            ``"owner/repo/file.gguf"``.
        dtype: The dtype of activations and float weights, whatever the files store. The default
            is float32 on a CPU or a GPU without bfloat16, and bfloat16 elsewhere.
        overrides: Values that replace those of config.json, such as ``{"sliding_window": 64}``.
        mesh: A mesh with a ``"model"`` axis, over which the weights are split.
        weights: How matrices are held. ``"float"`` converts them to ``dtype``, as training needs.
            ``"stored"`` keeps 16-bit matrices and GGUF blocks. ``"int8"`` and ``"int4"`` quantise.
        revision: A commit, branch or tag on the hub. The default is the cached commit, or main.
        adapter: The folder or hub id of a PEFT LoRA to merge in.

    Raises:
        CheckpointError: If a file is missing, damaged or unsupported, or the hub fails.
        ValueError: If an argument is invalid, or the weights do not fit in free memory.
    """
    check_not_forked()
    dtype, form = resolve_dtype(dtype), WeightForm.named(weights)
    checkpoint = open_checkpoint(path, overrides=overrides, revision=revision, adapter=adapter)
    text = with_overrides(checkpoint.text(), overrides or {})
    return load_decoder(checkpoint, text, mesh, dtype, form)


def load_config(path: Location, *, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    """Returns the config that ``load_model`` would give, and downloads no weights."""
    return open_checkpoint(path, overrides=overrides, download_gguf=False).config


@Progress().showing()
def open_checkpoint(
    path: Location,
    *,
    overrides: Mapping[str, Any] | None = None,
    revision: str | None = None,
    adapter: Location | None = None,
    download_gguf: bool = True,
) -> Checkpoint:
    """Reads a checkpoint's config and headers, but no weights.

    Without ``download_gguf`` no weights are downloaded, and a GGUF must be in the cache already.
    """
    validate.instance("overrides", overrides, Mapping | None, "a dict of config values")
    validate.instance("adapter", adapter, str | os.PathLike | None, "a folder or a hub id")
    if revision is not None and not validate.text("revision", revision):
        raise ValueError("revision is empty: give a commit, a branch or a tag, or leave it out")
    if revision and _is_local(path):
        raise ValueError(f"revision is for the hub, but {path} is a local path: leave it out")
    overrides = overrides or {}
    lora = None if adapter is None else Adapter(Files(adapter))
    if lora:
        lora.check_base_name(os.fspath(path))
    opened = _open(path, overrides, revision, download_gguf)
    if isinstance(opened, Adapter):
        if lora:
            raise ValueError(f"{opened.name} is an adapter too: give adapter= beside a whole model")
        lora, opened = opened, _open_base(opened, overrides, download_gguf)
    lora = lora or adapter_inside(path)
    return MergedCheckpoint(opened, lora, overrides) if lora else opened


def _is_local(path: Location) -> bool:
    return os.path.exists(os.path.expanduser(path))


def _open(
    path: Location, overrides: Mapping[str, Any], revision: str | None, download_gguf: bool
) -> Checkpoint | Adapter:
    local = Path(os.path.expanduser(path))
    if os.path.isfile(local / MANIFEST):
        return SavedModel(path, overrides)
    on_hub = None if _is_local(path) else gguf_names.parse(os.fspath(path))
    if on_hub or (local.suffix.lower() == ".gguf" and not os.path.isdir(local)):
        if not on_hub and not os.path.isfile(local):
            raise CheckpointError(f"there is no file {local}: check the path, or download it first")
        with blaming(f"cannot read {path}", "run pip install gguf", ModuleNotFoundError):
            from jaxpaged.io.gguf.source import GGUFCheckpoint
        return GGUFCheckpoint(on_hub.fetch(revision, download_gguf) if on_hub else local, overrides)
    files = Files(path, revision)
    if is_adapter(files):
        return Adapter(files)
    return SafetensorsCheckpoint(files, overrides, download_gguf)


def _open_base(adapter: Adapter, overrides: Mapping[str, Any], download_gguf: bool) -> Checkpoint:
    name, remedy = adapter.name, f"load a base of your choice with adapter={adapter.name!r}"
    if not adapter.base:
        raise CheckpointError(f"{name} has no base_model_name_or_path: {remedy}")
    revision = None if _is_local(adapter.base) else adapter.base_revision
    try:
        base = _open(adapter.base, overrides, revision, download_gguf)
    except CheckpointError as error:
        raise CheckpointError(f"cannot open the base of {name}: {error}; or {remedy}") from error
    if isinstance(base, Adapter):
        raise CheckpointError(f"the base of {name} is the adapter {base.name}: {remedy}")
    return base
