"""What decides an ``LLM``'s answers, as JSON values, for programs that store answers and resume.

Outputs store these values, so each must keep its meaning. Those at their defaults are left out, so
that a setting which a later release adds changes nothing. A user's own code counts as the program
that it traces to, which another version of JAX or of this package may change.
"""

import contextlib
import functools
import hashlib
import inspect
import json
import linecache
from typing import Any, cast

import jax

from jaxpaged.api.saving.digests import describe_rewrite
from jaxpaged.cache.compression.frozen import freeze_compression
from jaxpaged.cache.compression.frozen_score import freeze_score
from jaxpaged.cache.compression.given import check_serves_any_sequence
from jaxpaged.cache.compression.tokens import Probe
from jaxpaged.cache.compression.transform import call_transform
from jaxpaged.cache.config import CacheConfig
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.layer_specs import LayerSpec
from jaxpaged.cache.protocols import Compression, Rewrite, Step
from jaxpaged.cache.registry import is_registered
from jaxpaged.cache.retention.frozen import FrozenPolicy, freeze_policy
from jaxpaged.cache.spec import KVSpec
from jaxpaged.engine import Engine
from jaxpaged.models.text import TextAssets
from jaxpaged.text.tokenizer import Tokenizer, contents_of
from jaxpaged.traced import Traced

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
        **lossy_methods(engine.cache_config, text.tokenizer),
    }


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def lossy_methods(
    config: CacheConfig, tokenizer: Tokenizer | None, length: int = _TRACED_TOKENS
) -> Settings:
    """Describes the methods that change answers, with the page size on which those depend.

    A user's own code is described by what it does to a sequence of that ``length``.
    """
    steps = config.method.steps if config.method else ()
    described = ", ".join(_step(step, config.spec, tokenizer, length) for step in steps)
    lossy = {GLOBAL: described} if steps else {}
    for group, policy in config.policies.items():
        if policy.interval:
            held = freeze_policy(policy, config.spec, group, config.page_size, _TRACED_PAGES)
            lossy[group] = digest(held.identity) if isinstance(held, FrozenPolicy) else repr(held)
    given = {"retention": lossy, "sparse": config.sparse and repr(config.sparse)}
    settings = {name: value for name, value in given.items() if value}
    return settings and settings | {"page_size": config.page_size}


def _step(step: Step, spec: KVSpec, tokenizer: Tokenizer | None, length: int) -> str:
    if is_registered(step):
        return repr(step)
    if not isinstance(step, Compression):
        return _rewrite(cast(Rewrite, step), spec, length)
    check_serves_any_sequence(step.score)
    size = max(_TRACED_TOKENS, 2 ** (length - 1).bit_length())  # As a score's tokens are padded.
    ask = getattr(step.score, "probes", None)
    score = freeze_score(step.score, spec, 1, [size], _TRACED_TOKENS if ask else 0)
    [select] = freeze_compression(step, score, spec, 1).select.values()
    calls_back = any(x.program.calls_back for x in score.all_programs)
    parts = {
        "score": _with_callbacks(step.score, score.all_programs) if calls_back else score.digest(),
        "select": select.digest(),
    }
    if ask:
        probes = example_probes(step, spec, tokenizer, length)
        parts["probes"] = str([(list(map(int, x.token_ids)), x.start, x.end) for x in probes])
    return digest(vars(step) | parts)


def example_probes(
    step: Step, spec: KVSpec, tokenizer: Tokenizer | None, length: int
) -> list[Probe]:
    """Returns the probes, if any, that a step's score asks of a made-up sequence of that length."""
    ask = getattr(getattr(step, "score", None), "probes", None)
    return list(ask([x % spec.vocab_size for x in range(length)], tokenizer)) if ask else []


def _rewrite(step: Rewrite, spec: KVSpec, length: int) -> str:
    def trace(index: int, layer: LayerSpec) -> Traced:
        keys = jax.ShapeDtypeStruct((length, layer.kv_heads, layer.head_dim), "float32")
        return Traced.of(functools.partial(call_transform, step.function, index), keys, keys)

    # It may need real numbers, as NumPy does. If it is at fault, it raises again below.
    with contextlib.suppress(Exception):
        programs = [trace(i, layer) for i, layer in enumerate(spec.layers) if layer.has_pages]
        if any(x.program.calls_back for x in programs):
            return digest([step.interval, _with_callbacks(step.function, programs)])
        return digest([step.interval, *(x.digest() for x in programs)])
    return digest([describe_rewrite(step, spec, length), _source(step.function)])


def _with_callbacks(function: Any, programs: list[Traced]) -> str:
    """Returns a digest of a function's programs, with the source of the Python that they call."""
    distinct = dict.fromkeys(programs)
    called = [callback for x in distinct for callback in x.program.callbacks]
    return digest([*(x.portable_digest() for x in distinct), *map(_source, [function, *called])])


def _source(function: Any) -> str:
    """Stands for code that no program shows: a digest of the file or the cell that defines it."""
    while inner := getattr(function, "score", None) or getattr(function, "func", None):
        function = inner
    function = inspect.unwrap(function)
    defined = function if inspect.isroutine(function) else type(function).__call__
    code = getattr(defined, "__code__", None)  # A compiled function has none.
    return digest([defined.__qualname__, *(linecache.getlines(code.co_filename) if code else ())])
