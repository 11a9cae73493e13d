"""What decides an ``LLM``'s answers, as JSON values, for programs that store answers and resume.

Outputs store these values, so each must keep its meaning. Those at their defaults are left out, so
that a setting which a later release adds changes nothing. A user's own code counts as the program
that it traces to, which another version of JAX or of this package may change.
"""

import hashlib
import json
from typing import Any, cast

from jaxpaged.api.saving.digests import describe_rewrite
from jaxpaged.cache.compression.frozen import freeze_compression
from jaxpaged.cache.compression.frozen_score import freeze_score
from jaxpaged.cache.config import CacheConfig
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import Compression, Method, Rewrite, Step
from jaxpaged.cache.registry import is_registered
from jaxpaged.cache.retention.frozen import FrozenPolicy, freeze_policy
from jaxpaged.cache.spec import KVSpec
from jaxpaged.engine import Engine
from jaxpaged.models.text import TextAssets
from jaxpaged.text.tokenizer import contents_of

Settings = dict[str, Any]

_TRACED_TOKENS = 256  # Of the sequence that a compression is traced on,
_TRACED_PAGES = 64  # and of the row that a page policy is, whatever the pools' size.
_TEMPLATES = ("chat_template", "tool_template")


def identity_of(engine: Engine, text: TextAssets, fingerprint: str) -> Settings:
    """Returns ``LLM.identity``. Sizes, the backend and the mesh change only the rounding."""
    settings = engine.settings()
    tokenizer = contents_of(text.tokenizer) if text.tokenizer else {}
    templates = [tokenizer.pop(name, None) for name in _TEMPLATES]
    optional = {
        "kv_dtype": settings["kv_dtype"] != settings["dtype"] and settings["kv_dtype"],
        "deterministic": settings["deterministic"],
    }
    return {
        "model": fingerprint[:12],
        "dtype": settings["dtype"],
        "tokenizer": digest(tokenizer),
        "template": digest(templates),
        "end_tokens": sorted(text.end_tokens),
        **{name: value for name, value in optional.items() if value},
        **_lossy_methods(engine.cache_config),
    }


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _lossy_methods(config: CacheConfig) -> Settings:
    """Describes the methods that change answers, with the page size on which those depend."""
    lossy = {GLOBAL: _method(config.method, config.spec)} if config.method else {}
    for group, policy in config.policies.items():
        if policy.interval:
            held = freeze_policy(policy, config.spec, group, config.page_size, _TRACED_PAGES)
            lossy[group] = digest(held.identity) if isinstance(held, FrozenPolicy) else repr(held)
    given = {"retention": lossy, "sparse": config.sparse and repr(config.sparse)}
    settings = {name: value for name, value in given.items() if value}
    return settings and settings | {"page_size": config.page_size}


def _method(method: Method, spec: KVSpec) -> str:
    """Describes a method. A user's own score counts as the program that it traces to."""
    return ", ".join(_step(step, spec) for step in method.steps)


def _step(step: Step, spec: KVSpec) -> str:
    if is_registered(step):
        return repr(step)
    if not isinstance(step, Compression):
        return describe_rewrite(cast(Rewrite, step), spec)
    probe_size = _TRACED_TOKENS if getattr(step.score, "probes", None) else 0
    score = freeze_score(step.score, spec, 1, [_TRACED_TOKENS], probe_size)
    [select] = freeze_compression(step, score, spec, 1).select.values()
    return digest(vars(step) | {"score": score.digest(), "select": select.digest()})
