"""What travels with a model so that it can read and write text."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class TextAssets:
    """Static under ``jit``, and equal between two loads of one checkpoint."""

    tokenizer: Any = None  # a jaxpaged.io.tokenizer.Tokenizer, which compares by content
    end_tokens: frozenset[int] = frozenset()
    # Keywords of SamplingParams.
    sampling_defaults: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
