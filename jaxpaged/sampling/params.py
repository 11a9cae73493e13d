"""How a request samples, and when it stops."""

import dataclasses
import math
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flax.core import FrozenDict

from jaxpaged import validate
from jaxpaged.sampling import constraints

MAX_SAMPLES = 16_384
MAX_STOPS = 256
MAX_STOP_LENGTH = 4_096
MAX_LOGPROBS = 1_024
MAX_BIASES = 262_144

CONSTRAINTS = ("json_schema", "regex", "choices")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The defaults change no logit and filter nothing, but for a checkpoint's suppressed tokens.

    Settings apply in this order: ``logit_bias``, the repetition penalty, the presence and frequency
    penalties, ``min_tokens``, ``logits_processor``, a constraint, temperature, top-k, top-p, min-p.
    Log-probabilities are the model's own, from before all of them.

    A draw depends only on the seed, the sample's index, the position and the logits. Sample ``i``
    of ``n`` has the index ``first_sample + i``.
    """

    max_tokens: int = 256
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    n: int = 1
    seed: int | None = None  # None gives each request a seed of its own.
    first_sample: int = 0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    # A pure JAX function (generated_ids, count, logits) -> logits, which runs before temperature.
    logits_processor: Callable[[Any, Any, Any], Any] | None = None
    logprobs: int | None = None  # How many of the likeliest ids to report at each token.
    prompt_logprobs: int | None = None  # The same for the prompt. With it, max_tokens may be 0.
    repetition_penalty: float = 1.0  # As in transformers, over the prompt and the reply.
    presence_penalty: float = 0.0  # These two as in OpenAI's API, over the reply.
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None  # -inf bans an id.
    # Never drawn, whatever their bias. With None, an `LLM` takes its checkpoint's.
    suppress_tokens: Sequence[int] | None = None
    min_tokens: int = 0
    skip_special_tokens: bool = True  # In the text. Stop strings match them either way.
    parallel_tool_calls: bool = True  # Without it, a reply ends at its first call.
    parse_tool_calls: bool = True  # Without it, a reply is an answer even if it has tools.
    # At most one constraint. A reply that ends with "stop" conforms to it, or else has tool calls.
    json_schema: Mapping[str, Any] | str | None = None  # Kept as JSON text.
    regex: str | None = None
    choices: Sequence[str] | None = None

    def __post_init__(self) -> None:
        fewest_tokens = 1 if self.prompt_logprobs is None else 0
        checked = {
            "max_tokens": validate.integer("max_tokens", self.max_tokens, fewest_tokens),
            "temperature": validate.number("temperature (0 is greedy)", self.temperature),
            "top_k": validate.integer("top_k (0 is off)", self.top_k, least=0),
            "top_p": validate.number("top_p (1 is off)", self.top_p, most=1),
            "min_p": validate.number("min_p (0 is off)", self.min_p, most=1),
            "n": validate.integer("n", self.n, most=MAX_SAMPLES),
            "first_sample": validate.integer("first_sample", self.first_sample, 0, 2**30),
            "stop": _stops(self.stop),
            "stop_token_ids": _ids("stop_token_ids", self.stop_token_ids),
            "skip_special_tokens": validate.flag("skip_special_tokens", self.skip_special_tokens),
            "parallel_tool_calls": validate.flag("parallel_tool_calls", self.parallel_tool_calls),
            "parse_tool_calls": validate.flag("parse_tool_calls", self.parse_tool_calls),
            "logprobs": _count("logprobs", self.logprobs),
            "prompt_logprobs": _count("prompt_logprobs", self.prompt_logprobs),
            "repetition_penalty": _repetition_penalty(self.repetition_penalty),
            "presence_penalty": validate.number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": validate.number(
                "frequency_penalty", self.frequency_penalty, -2, 2
            ),
            "logit_bias": _biases(self.logit_bias),
            "min_tokens": validate.integer("min_tokens", self.min_tokens, least=0),
            "json_schema": constraints.checked_schema(self.json_schema),
            "regex": constraints.checked_regex(self.regex),
            "choices": constraints.checked_choices(self.choices),
        }
        if self.suppress_tokens is not None:
            checked["suppress_tokens"] = _ids("suppress_tokens", self.suppress_tokens)
        if self.seed is not None:
            checked["seed"] = validate.integer("seed", self.seed, least=0, most=2**64 - 1)
        if not (self.logits_processor is None or callable(self.logits_processor)):
            raise TypeError("logits_processor must be one function (generated_ids, count, logits)")
        if self.top_p == 0:
            raise ValueError("top_p=0 would leave no token: use temperature=0 for greedy decoding")
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        self._check_combination()

    @property
    def constrained(self) -> bool:
        """Whether it has a ``json_schema``, a ``regex`` or ``choices``."""
        return any(getattr(self, name) is not None for name in CONSTRAINTS)

    def _check_combination(self) -> None:
        if self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens:,}) is more than max_tokens ({self.max_tokens:,})"
            )
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"give at most one constraint, not {' and '.join(given)}")
        if given and self.stop:
            raise ValueError(
                f"stop strings could cut a reply before it conforms to {given[0]}: "
                "give one or the other"
            )


def _ids(name: str, ids: Any) -> tuple[int, ...]:
    listed = sorted(ids) if isinstance(ids, set | frozenset) else ids
    return tuple(validate.token_ids(name, listed).tolist())


def _stops(stop: Any) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(text, str) for text in stops):
        raise TypeError(f"stop must be a string or a list of strings, not {stop!r:.80}")
    if len(stops) > MAX_STOPS or not all(0 < len(text) <= MAX_STOP_LENGTH for text in stops):
        raise ValueError(
            f"stop takes up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_LENGTH:,} characters"
        )
    return tuple(stops)


def _count(name: str, count: Any) -> int | None:
    return None if count is None else validate.integer(name, count, 0, MAX_LOGPROBS)


def _repetition_penalty(penalty: Any) -> float:
    checked = validate.number("repetition_penalty (1 is off)", penalty)
    if checked == 0:
        raise ValueError("repetition_penalty (1 is off) must be above 0")
    return checked


def _biases(biases: Any) -> Mapping[int, float] | None:
    if biases is None:
        return None
    if not isinstance(biases, Mapping):
        raise TypeError(f"logit_bias must be a dict from token id to number, not {biases!r:.80}")
    if len(biases) > MAX_BIASES:
        raise ValueError(f"logit_bias takes up to {MAX_BIASES:,} ids, not {len(biases):,}")
    checked = {}
    for key, bias in biases.items():
        token = validate.integer("a token id in logit_bias", key, least=0)
        if isinstance(bias, bool) or not isinstance(bias, numbers.Real):
            raise TypeError(f"logit_bias[{token}] must be a number, not {bias!r:.80}")
        overflows = isinstance(bias, int) and abs(bias) > sys.float_info.max
        if overflows or not float(bias) < math.inf:
            raise ValueError(
                f"logit_bias[{token}] must be finite, or -inf to ban it, not {bias!s:.80}"
            )
        checked[token] = float(bias)
    return FrozenDict(checked)
