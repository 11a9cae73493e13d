"""The tokenizer, end tokens and sampling defaults that travel with a model."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class TextAssets:
    """A model's ``text``. It is static under ``jit``, and equal for two loads of one model."""

    tokenizer: Any = None  # A Tokenizer, which models/ may not import. It compares by content.
    end_tokens: frozenset[int] = frozenset()
    # Keywords of SamplingParams.
    sampling_defaults: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
