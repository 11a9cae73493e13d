"""What decides a run's answers. Each line of an output holds it, so that a resume can compare.

As in `LLM.identity`, each value must mean the same for ever, and defaults are left out.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from jaxpaged import LLM, SamplingParams

Settings = dict[str, Any]

_LONGEST = 128  # Characters of JSON. A longer value is written as its digest.
_WHICH_SAMPLES = ("n", "first_sample")  # A sample is the same whatever others are drawn.
# For a difference that has no flag of its name.
_IN_WORDS = {
    "model": "the model (its weights, --adapter, --weights or --overrides)",
    "tokenizer": "the tokenizer",
    "template": "the chat template",
    "end_tokens": "the model's end tokens",
    "max_len": "the length that cuts this reply short (--max-len, or the pools' size)",
}


class Run:
    def __init__(
        self, llm: LLM, raw: bool, sampling: Mapping[str, Any], chat: Mapping[str, Any]
    ) -> None:
        """The last three are the flags."""
        self._settings, self._longest = _settings(llm, raw, sampling, chat), llm.settings["max_len"]

    def of_reply(self, length: int) -> Settings:
        """``length`` counts the prompt too. Only a reply that reaches the limit depends on it."""
        return self._settings | ({"max_len": self._longest} if length >= self._longest else {})

    def differences(self, earlier: Settings, length: int) -> list[str]:
        """From the settings of a reply of that length, in words."""
        now, found = self.of_reply(length), []
        for name in earlier | now:
            if (before := earlier.get(name)) != (after := now.get(name)):
                what = _IN_WORDS.get(name, f"--{name.replace('_', '-')}")
                found.append(f"{what} was {_shown(before)} and is {_shown(after)}")
        return found


def _settings(
    llm: LLM, raw: bool, sampling: Mapping[str, Any], chat: Mapping[str, Any]
) -> Settings:
    given = {name: value for name, value in {"raw": raw, **chat}.items() if value}
    settings = llm.identity | given | _sampling(llm.default_params(**sampling))
    return {name: _short(value) for name, value in settings.items()}


def _sampling(params: SamplingParams) -> Settings:
    plain = SamplingParams()
    names = (x.name for x in dataclasses.fields(params) if x.name not in _WHICH_SAMPLES)
    values = {x: getattr(params, x) for x in names if getattr(params, x) != getattr(plain, x)}
    # An empty list is no other than none.
    return {name: value for name, value in values.items() if value not in ((), {})}


def _short(value: Any) -> Any:
    """As it comes back from JSON."""
    text = json.dumps(dict(sorted(value.items())) if isinstance(value, Mapping) else value)
    if len(text) <= _LONGEST:
        return json.loads(text)
    return hashlib.sha256(json.dumps(text).encode()).hexdigest()[:12]


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
