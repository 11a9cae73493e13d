"""What decides a run's answers. Each line of an output holds it, so that a resume can compare.

Outputs store these values, so each must mean the same for ever. Those at their defaults are left
out, so that a setting which a later release adds changes nothing.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from jaxpaged import scores
from jaxpaged.api.llm import LLM
from jaxpaged.cache.policies.frozen import FrozenPolicy, frozen
from jaxpaged.cache.policies.top_tokens import Compressed, TopTokens
from jaxpaged.cache.spec import KVSpec
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.text.tokenizer import contents_of

Settings = dict[str, Any]

_LONGEST = 128  # Characters of JSON. A longer value is written as its digest.
_TRACED_PAGES = 64  # Of the row that a page policy is traced on, whatever the pools' size.
_WHICH_SAMPLES = ("n", "first_sample")  # A sample is the same whatever others are drawn.
_TEMPLATES = ("chat_template", "tool_template")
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
    """Batch sizes, the backend and the mesh change only the rounding."""
    engine, text = llm.settings, llm._inputs.text
    tokenizer = contents_of(text.tokenizer) if text.tokenizer else {}
    templates = [tokenizer.pop(name, None) for name in _TEMPLATES]
    optional = {
        "kv_dtype": engine["kv_dtype"] != engine["dtype"] and engine["kv_dtype"],
        "deterministic": engine["deterministic"],
        "raw": raw,
        **chat,
    }
    settings = {
        "model": llm.fingerprint[:12],
        "dtype": engine["dtype"],
        "tokenizer": _digest(tokenizer),
        "template": _digest(templates),
        "end_tokens": sorted(text.end_tokens),
        **{name: value for name, value in optional.items() if value},
        **_policies(llm),
        **_sampling(llm.default_params(**sampling)),
    }
    return {name: _short(value) for name, value in settings.items()}


def _sampling(params: SamplingParams) -> Settings:
    plain = SamplingParams()
    names = (x.name for x in dataclasses.fields(params) if x.name not in _WHICH_SAMPLES)
    values = {x: getattr(params, x) for x in names if getattr(params, x) != getattr(plain, x)}
    # An empty list is no other than none.
    return {name: value for name, value in values.items() if value not in ((), {})}


def _policies(llm: LLM) -> Settings:
    """Those that lose something. What they lose goes by pages."""
    needs, lossy = llm._inputs.sizes.needs, {}
    for group, policy in needs.policies.items():
        if isinstance(policy, Compressed):
            lossy[group] = _top_tokens(policy.top_tokens, needs.spec)
        elif policy.interval:
            held = frozen(policy, needs.spec, group, needs.page_size, _TRACED_PAGES)
            lossy[group] = _digest(held._identity) if isinstance(held, FrozenPolicy) else repr(held)
    given = {"retention": lossy, "sparse": llm.settings["sparse"]}
    settings = {name: value for name, value in given.items() if value}
    return settings and settings | {"page_size": needs.page_size}


def _top_tokens(policy: TopTokens, spec: KVSpec) -> str:
    """A score of the user's own counts as the program that it traces to, with its arrays."""
    if type(policy.score).__module__ == scores.__name__:
        return repr(policy)
    [scorer] = policy.rule(spec).scorers.values()
    return _digest(vars(policy) | {"score": scorer.digest()})


def _short(value: Any) -> Any:
    """As it comes back from JSON."""
    text = json.dumps(dict(sorted(value.items())) if isinstance(value, Mapping) else value)
    return json.loads(text) if len(text) <= _LONGEST else _digest(text)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
