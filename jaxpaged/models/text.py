"""What travels with a model so that it can read and write text.

The model only carries it, so the tokenizer is opaque here. Pickled models name this module.
"""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class TextAssets:
    """Static under ``jit``, and equal between two loads of one checkpoint."""

    tokenizer: Any = None  # a jaxpaged.text.tokenizer.Tokenizer, which compares by content
    end_tokens: frozenset[int] = frozenset()
    # Keywords of SamplingParams.
    sampling_defaults: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
