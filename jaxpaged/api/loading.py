"""Loads the model that an ``LLM`` serves, and any draft that guesses for it."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxpaged.cache.spec import KVSpec
from jaxpaged.device.dtypes import resolve_dtype
from jaxpaged.drafters.function import FunctionDrafter
from jaxpaged.drafters.model import ModelDrafter
from jaxpaged.engine import Draft, Drafter, EngineConfig, Sizes, checkpoint_options, weight_form_of
from jaxpaged.io.checkpoint import load_model
from jaxpaged.io.hf.text import with_tokenizer
from jaxpaged.models.forward import Model
from jaxpaged.models.relayout import decoders_in
from jaxpaged.models.serving.flat_model import FlatModel
from jaxpaged.models.serving.snapshot import snapshot
from jaxpaged.models.text import TextAssets
from jaxpaged.text.tokenizer import ordinary_tokens

_MOST_PADDING = 0.01  # Models with one tokenizer may pad its ids to sizes that differ this much.


class Served(NamedTuple):
    """A model as an engine takes it."""

    model: FlatModel
    spec: KVSpec
    text: TextAssets


def load_served(model: str | os.PathLike[str] | Model, config: EngineConfig) -> Served:
    """Reads a checkpoint, or takes a loaded model's weights, as the settings say."""
    flat = _flat_model(model, config)
    module = flat.build()
    text = _text_of(module)
    text = text if config.tokenizer is None else with_tokenizer(text, config.tokenizer)
    return Served(flat, module.kv_spec, text)


def drafter_maker(config: EngineConfig, served: Served) -> Callable[[Sizes], Drafter] | None:
    """Loads and checks any draft. Returns what makes the drafter for an engine of given sizes."""
    if (given := config.speculate) is None:
        return None
    if not isinstance(given, Draft):
        return functools.partial(FunctionDrafter, given)
    # Several hosts must make the same guesses. On one, a small model is best left whole.
    mesh = config.mesh if config.mesh is not None and config.mesh.is_multi_process else None
    own = EngineConfig(
        dtype=config.dtype, backend=config.backend, mesh=mesh, copy_weights=config.copy_weights
    )
    draft = load_served(given.model, own)
    _check_same_vocabulary(draft, served)
    return functools.partial(
        ModelDrafter, draft.model, draft.spec, given.tokens, served.model.nbytes
    )


def _flat_model(model: str | os.PathLike[str] | Model, config: EngineConfig) -> FlatModel:
    dtype, reading = resolve_dtype(config.dtype, config.backend), checkpoint_options(config)
    if isinstance(model, str | os.PathLike):
        form = weight_form_of(config)
        loaded = load_model(model, dtype=dtype, mesh=config.mesh, weights=form.value, **reading)
        return FlatModel.of(loaded, dtype, form)
    for name, value in reading.items():
        if value:
            raise ValueError(f"a loaded model cannot take {name}: pass that to load_model")
    form = weight_form_of(config, is_loaded=True)
    return snapshot(model, dtype, config.mesh, form, copy=config.copy_weights)


def _text_of(module: Any) -> TextAssets:
    """Returns a module's tokenizer and defaults, or those of the loaded model that it wraps."""
    if isinstance(text := getattr(module, "text", None), TextAssets):
        return text
    size = module.kv_spec.vocab_size
    wrapped = [x.text for x in decoders_in(module) if x.config.vocab_size == size]
    return wrapped[0] if wrapped else TextAssets()


def _check_same_vocabulary(draft: Served, served: Served) -> None:
    def refusal(cause: str) -> ValueError:
        return ValueError(
            f"the draft has another vocabulary than the model, as {cause}: "
            "choose a smaller model of the same family, or use jp.NGram()"
        )

    sizes = draft.spec.vocab_size, served.spec.vocab_size
    tokenizers = [x.text.tokenizer for x in (draft, served) if x.text.tokenizer is not None]
    have_both = len(tokenizers) == 2
    if not math.isclose(*sizes, rel_tol=_MOST_PADDING if have_both else 0):
        raise refusal(f"it has {sizes[0]:,} tokens, and the model {sizes[1]:,}")
    if have_both and tokenizers[0] != tokenizers[1]:
        theirs, ours = map(ordinary_tokens, tokenizers)
        for index in sorted(theirs.keys() & ours.keys()):
            if (token := theirs[index]) != ours[index]:
                raise refusal(f"its token {index} is {token!r}, and the model's {ours[index]!r}")
