"""The settings that decide a run's answers. Each output line has them, for a resume to compare.

As in ``LLM.identity``, a value must keep its meaning in every release, and defaults are left out.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from jaxpaged import LLM, SamplingParams
from jaxpaged.cli.flags import spelled

_LONGEST = 128  # Characters of JSON. A longer value is written as its digest.
_WHICH_SAMPLES = ("n", "first_sample")  # A sample is the same whatever others are drawn.
_WITHOUT_FLAG = {
    "model": "the model (its weights, --adapter, --weights or --overrides)",
    "tokenizer": "the tokenizer",
    "template": "the chat template",
    "end_tokens": "the model's end tokens",
    "max_len": "the length that cuts this reply short (--max-len, or the pools' size)",
}


class RunSettings:
    """The settings of a model under the flags ``raw``, ``sampling`` and ``chat``."""

    def __init__(self, llm: LLM, raw: bool, sampling: dict[str, Any], chat: dict[str, Any]) -> None:
        settings = llm.identity | {name: x for name, x in {"raw": raw, **chat}.items() if x}
        defaults = vars(SamplingParams())
        for name, value in vars(llm.default_params(**sampling)).items():
            if name not in _WHICH_SAMPLES and value not in (defaults[name], (), {}):
                settings[name] = value
        self._settings = {name: _stored(value) for name, value in settings.items()}
        self._max_len = llm.settings["max_len"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunSettings) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return json.dumps(self.for_length(self._max_len))

    def for_length(self, length: int) -> dict[str, Any]:
        """Returns those of a prompt and reply. ``max_len`` counts only if they reach it."""
        return self._settings | ({"max_len": self._max_len} if length >= self._max_len else {})

    def differences(self, earlier: dict[str, Any], length: int) -> list[str]:
        """Describes each setting that differs from an earlier reply's."""
        now = self.for_length(length)
        return [
            f"{_WITHOUT_FLAG.get(name, spelled(name))} was {_shown(before)} and is {_shown(after)}"
            for name in earlier | now
            if (before := earlier.get(name)) != (after := now.get(name))
        ]


def _stored(value: Any) -> Any:
    """Returns a value as it will be read back from JSON, or its digest if it is long."""
    text = json.dumps(dict(sorted(value.items())) if isinstance(value, Mapping) else value)
    if len(text) <= _LONGEST:
        return json.loads(text)
    return hashlib.sha256(json.dumps(text).encode()).hexdigest()[:12]


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
