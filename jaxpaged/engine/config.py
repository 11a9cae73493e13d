"""Every setting of an ``LLM``. Its keywords, its help, the flags and ``plan`` come from here."""

import copy
import dataclasses
import functools
import os
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxpaged import validate
from jaxpaged.cache.backend import check_name
from jaxpaged.cache.config import Policies
from jaxpaged.cache.pools import FORMATS, KvDtype, resolve_format
from jaxpaged.cache.protocols import PoolFormat, SparseAttention
from jaxpaged.device.dtypes import resolve_dtype
from jaxpaged.models.weights.forms import WeightForm

MOST_GUESSES = 255  # For one reply in one step.


@dataclasses.dataclass(frozen=True)
class Draft:
    """Guesses with a smaller model of the same vocabulary, for ``LLM(speculate=...)``.

    Args:
        model: A name on the hub, a folder, a ``.gguf`` file or a loaded model, as ``LLM`` takes.
        tokens: The most guesses for one reply in one step.
    """

    model: Any
    tokens: int = 4

    def __post_init__(self) -> None:
        validate.integer("tokens", self.tokens, most=MOST_GUESSES)
        if not (isinstance(self.model, str | os.PathLike) or hasattr(self.model, "kv_spec")):
            raise TypeError(
                f"Draft takes a model's name, its path or a loaded model, not {self.model!r:.80}"
            )


def _setting(default: Any, meaning: str, *, recorded: bool = True, **bounds: int) -> Any:
    """Declares a field. ``recorded`` puts it in ``llm.settings``; ``bounds`` check an integer."""
    metadata = {"help": meaning, "recorded": recorded, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The keywords of ``LLM``, checked. None stands for a default that follows the machine."""

    revision: str | None = _setting(None, "A commit, branch or tag of a model on the hub.")
    adapter: str | os.PathLike[str] | None = _setting(
        None, "A PEFT LoRA to merge in: a folder or a hub id."
    )
    overrides: Mapping[str, Any] | None = _setting(
        None, 'Config values to replace, such as {"sliding_window": 64}.'
    )
    tokenizer: Any = _setting(
        None, "A hub id, a folder or a tokenizer, in place of the checkpoint's.", recorded=False
    )
    dtype: DTypeLike | None = _setting(
        None, "The activations' dtype: float32 (a CPU's default), bfloat16 (a GPU's) or float16."
    )
    weights: str | None = _setting(
        None, "How matrices are held: stored (as the file has them), float, int8 or int4."
    )
    copy_weights: bool = _setting(
        True,
        "False serves a loaded model's own buffers, which you must not donate.",
        recorded=False,
    )
    mesh: Mesh | None = _setting(None, "The devices to split the model over.", recorded=False)
    backend: str = _setting("auto", "The kernels: auto, pallas, native, xla or interpret.")
    kv_dtype: KvDtype | None = _setting(
        None,
        f"What the pools store, by default dtype: {', '.join(FORMATS)}, or a pair such as "
        '{"keys": "int8", "values": "int4"}, which int8/int4 spells too.',
    )
    page_size: int = _setting(16, "The tokens in a page.", least=1)
    kv_memory: int | str | None = _setting(
        None, "The size of the pools on each device, in bytes or as 2GiB.", recorded=False
    )
    num_pages: int | Mapping[str, int] | None = _setting(
        None, 'The size of the pools in pages: N, or {"sliding": N, "global": M}.'
    )
    max_len: int | None = _setting(None, "The longest sequence.", least=1)
    max_seqs: int | None = _setting(None, "The most sequences in a step.", least=1)
    max_contexts: int = _setting(
        1024, "The most open contexts and cached prefixes.", recorded=False, least=0, most=2**20
    )
    chunk_size: int | None = _setting(None, "The most tokens in a step.", least=1, most=2**20)
    retention: Policies = _setting(None, "What the cache keeps: a method, or one for each group.")
    sparse: SparseAttention | None = _setting(None, "A method that reads few pages in decode.")
    prefix_cache: bool = _setting(True, "Reuses the pages of earlier requests and open contexts.")
    speculate: Draft | Callable[[list[int], int], Any] | None = _setting(
        None,
        "Where guesses come from, which make a few replies quicker and change none: NGram(), "
        "Draft(model), or a function (token_ids, most) -> ids.",
        recorded=False,
    )
    deterministic: bool = _setting(False, "Gives the same bits whatever the batch, more slowly.")
    progress: bool | None = _setting(
        None, "Shows what a long call is doing; by default on a terminal.", recorded=False
    )

    def __post_init__(self) -> None:
        check_name(self.backend)
        store = functools.partial(object.__setattr__, self)
        for field in dataclasses.fields(self):
            value, bounds = getattr(self, field.name), field.metadata["bounds"]
            if bounds and not (value is None and field.default is None):
                store(field.name, validate.integer(field.name, value, **bounds))
            elif field.type is bool:
                store(field.name, bool(value))
        store("overrides", copy.copy(self.overrides))  # The caller may go on changing theirs.
        if isinstance(self.kv_dtype, Mapping):
            store("kv_dtype", resolve_format(self.kv_dtype).name)
        if self.kv_memory is not None:
            store("kv_memory", validate.byte_size("kv_memory", self.kv_memory))
            if self.num_pages is not None:
                raise ValueError("kv_memory and num_pages both size the pools: give only one")
        _check_speculate(self.speculate)
        pool_format_of(self)  # So that a bad dtype is refused before any weight is read.


def _check_speculate(given: Any) -> None:
    is_function = callable(given) and not (isinstance(given, type) or hasattr(given, "kv_spec"))
    if not (given is None or is_function or isinstance(given, Draft)):
        raise TypeError(
            "speculate takes jp.NGram(), jp.Draft(model) or a function (token_ids, most) -> ids, "
            f"not {given!r:.80}"
        )


def pool_format_of(config: EngineConfig) -> PoolFormat:
    dtype = resolve_dtype(config.dtype, config.backend)
    return resolve_format(dtype if config.kv_dtype is None else config.kv_dtype)


def weight_form_of(config: EngineConfig, is_loaded: bool = False) -> WeightForm:
    """Returns how matrices are held: by default as stored, or as floats for a loaded model."""
    default = "float" if is_loaded else "stored"
    return WeightForm.named(default if config.weights is None else config.weights)


def checkpoint_options(config: EngineConfig) -> dict[str, Any]:
    """Returns the settings that say how a checkpoint is read, as keywords of ``load_model``."""
    return {"overrides": config.overrides, "revision": config.revision, "adapter": config.adapter}


def recorded_settings(config: EngineConfig) -> dict[str, Any]:
    """Returns the settings that decide results, as they were given."""
    fields = dataclasses.fields(config)
    return {x.name: getattr(config, x.name) for x in fields if x.metadata["recorded"]}


def settings_help() -> str:
    """Returns each setting with its meaning, as the end of a docstring."""
    lines = (f"{x.name}: {x.metadata['help']}" for x in dataclasses.fields(EngineConfig))
    wrap = functools.partial(textwrap.fill, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return "\n\nKeyword Args:\n" + "\n".join(wrap(line, width=90) for line in lines)


EngineConfig.__doc__ = f"{EngineConfig.__doc__}{settings_help()}"
