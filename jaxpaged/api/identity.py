"""What decides an ``LLM``'s answers, as JSON values, for whatever stores answers to go on later.

Outputs store these values, so each must mean the same for ever. Those at their defaults are left
out, so that a setting which a later release adds changes nothing.
"""

import hashlib
import json
from typing import Any

from jaxpaged import scores
from jaxpaged.api.llm import LLM
from jaxpaged.cache.retention.frozen import FrozenPolicy, frozen
from jaxpaged.cache.spec import KVSpec
from jaxpaged.methods.top_tokens import Compressed, TopTokens
from jaxpaged.text.tokenizer import contents_of

Settings = dict[str, Any]

_TRACED_PAGES = 64  # Of the row that a page policy is traced on, whatever the pools' size.
_TEMPLATES = ("chat_template", "tool_template")


def identity_of(llm: LLM) -> Settings:
    """Batch sizes, the backend and the mesh change only the rounding, and are left out."""
    engine, text = llm.settings, llm._inputs.text
    tokenizer = contents_of(text.tokenizer) if text.tokenizer else {}
    templates = [tokenizer.pop(name, None) for name in _TEMPLATES]
    optional = {
        "kv_dtype": engine["kv_dtype"] != engine["dtype"] and engine["kv_dtype"],
        "deterministic": engine["deterministic"],
    }
    return {
        "model": llm.fingerprint[:12],
        "dtype": engine["dtype"],
        "tokenizer": digest(tokenizer),
        "template": digest(templates),
        "end_tokens": sorted(text.end_tokens),
        **{name: value for name, value in optional.items() if value},
        **_policies(llm),
    }


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _policies(llm: LLM) -> Settings:
    """Those that lose something. What they lose goes by pages."""
    needs, lossy = llm._inputs.sizes.needs, {}
    for group, policy in needs.policies.items():
        if isinstance(policy, Compressed):
            lossy[group] = _top_tokens(policy.top_tokens, needs.spec)
        elif policy.interval:
            held = frozen(policy, needs.spec, group, needs.page_size, _TRACED_PAGES)
            lossy[group] = digest(held.identity) if isinstance(held, FrozenPolicy) else repr(held)
    given = {"retention": lossy, "sparse": llm.settings["sparse"]}
    settings = {name: value for name, value in given.items() if value}
    return settings and settings | {"page_size": needs.page_size}


def _top_tokens(policy: TopTokens, spec: KVSpec) -> str:
    """A score of the user's own counts as the program that it traces to, with its arrays."""
    if type(policy.score).__module__ == scores.__name__:
        return repr(policy)
    [scorer] = policy.rule(spec).scorers.values()
    return digest(vars(policy) | {"score": scorer.digest()})
