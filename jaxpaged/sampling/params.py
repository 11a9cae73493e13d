"""How a request samples, and when it stops."""

import dataclasses
import math
import numbers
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
    """How to draw a request's replies, and when to stop. It is immutable, and checked when made.

    Settings apply in this order: ``logit_bias``, the repetition penalty, the presence and frequency
    penalties, ``min_tokens``, ``logits_processor``, a constraint, temperature, top-k, top-p, min-p.
    Log-probabilities are the model's own, from before all of them. Give at most one constraint:
    ``json_schema``, ``regex`` or ``choices``. A reply that ends with ``"stop"`` conforms to it,
    unless it calls a tool instead.

    Attributes:
        max_tokens: The most tokens in a reply. It may be 0 with ``prompt_logprobs``.
        temperature: Divides the logits. 0 is greedy.
        top_k: Keeps this many of the likeliest tokens. 0 is off.
        top_p: Keeps the fewest likeliest tokens whose probabilities reach this sum. 1 is off.
        min_p: Keeps tokens with at least this share of the best one's probability. 0 is off.
        n: The number of replies. The prompt is computed once for all of them.
        seed: A draw depends only on this, the sample's index, the position and the logits.
            Without one, each request gets a seed of its own.
        first_sample: Reply ``i`` has the sample index ``first_sample + i``.
        stop: Strings that end a reply, and are cut from it. A constraint rules them out.
        stop_token_ids: Ids that end a reply, besides the checkpoint's end tokens.
        ignore_eos: Goes on past the checkpoint's end tokens.
        logits_processor: A pure JAX function ``(generated_ids, count, logits) -> logits`` of one
            reply, with logits ``[vocab]``. The first ``count`` ids are valid.
        logprobs: How many of the likeliest ids to report at each token of the reply.
        prompt_logprobs: How many of the likeliest ids to report at each token of the prompt.
        repetition_penalty: As in transformers, over the prompt and the reply. 1 is off.
        presence_penalty: Subtracted from the logit of each token in the reply. From -2 to 2.
        frequency_penalty: Subtracted for each time that the reply has the token. From -2 to 2.
        logit_bias: A number to add to the logit of each id. ``-inf`` bans the id.
        suppress_tokens: Ids that are never drawn. With ``None``, ``LLM`` takes the checkpoint's.
        min_tokens: No end token or stop string ends a reply within this many tokens.
        skip_special_tokens: Leaves special tokens out of the text. Stop strings still match them.
        parallel_tool_calls: ``False`` ends a reply at its first tool call.
        parse_tool_calls: ``False`` reads a reply as an answer, even if there are tools.
        json_schema: A schema that the reply must meet, as JSON text or, in Python, a dict.
        regex: A pattern in Rust's syntax that the whole reply must match.
        choices: Strings, of which the reply must be one.
    """

    max_tokens: int = 256
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    n: int = 1
    seed: int | None = None
    first_sample: int = 0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logits_processor: Callable[[Any, Any, Any], Any] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    suppress_tokens: Sequence[int] | None = None
    min_tokens: int = 0
    skip_special_tokens: bool = True
    parallel_tool_calls: bool = True
    parse_tool_calls: bool = True
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None

    def __post_init__(self) -> None:
        def check(name: str, function: Callable[..., Any], *limits: Any, hint: str = "") -> None:
            value, default = getattr(self, name), getattr(SamplingParams, name)
            if value is not None or default is not None:
                object.__setattr__(self, name, function(name + hint, value, *limits))

        check("max_tokens", validate.integer, 1 if self.prompt_logprobs is None else 0)
        check("min_tokens", validate.integer, 0)
        check("temperature", validate.number, hint=" (0 is greedy)")
        check("top_k", validate.integer, 0, hint=" (0 is off)")
        check("top_p", validate.number, 0, 1, hint=" (1 is off)")
        check("min_p", validate.number, 0, 1, hint=" (0 is off)")
        check("n", validate.integer, 1, MAX_SAMPLES)
        check("first_sample", validate.integer, 0, 2**30)
        check("stop", _stops)
        check("stop_token_ids", _ids)
        check("repetition_penalty", validate.number, hint=" (1 is off)")
        check("presence_penalty", validate.number, -2, 2)
        check("frequency_penalty", validate.number, -2, 2)
        for name in ("skip_special_tokens", "parallel_tool_calls", "parse_tool_calls"):
            check(name, validate.flag)
        check("seed", validate.integer, 0, 2**64 - 1)
        check("logprobs", validate.integer, 0, MAX_LOGPROBS)
        check("prompt_logprobs", validate.integer, 0, MAX_LOGPROBS)
        check("logit_bias", _biases)
        check("suppress_tokens", _ids)
        check("json_schema", constraints.checked_schema)
        check("regex", constraints.checked_regex)
        check("choices", constraints.checked_choices)
        if not (self.logits_processor is None or callable(self.logits_processor)):
            raise TypeError("logits_processor must be one function (generated_ids, count, logits)")
        if self.top_p == 0:
            raise ValueError("top_p=0 would leave no token: use temperature=0 for greedy decoding")
        if self.repetition_penalty == 0:
            raise ValueError("repetition_penalty (1 is off) must be above 0")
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

    @property
    def constrained(self) -> bool:
        """Whether it has a ``json_schema``, a ``regex`` or ``choices``."""
        return any(getattr(self, name) is not None for name in CONSTRAINTS)


def _ids(name: str, ids: Any) -> tuple[int, ...]:
    listed = sorted(ids) if isinstance(ids, set | frozenset) else ids
    return tuple(validate.token_ids(name, listed).tolist())


def _stops(name: str, stop: Any) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(text, str) for text in stops):
        raise TypeError(f"{name} must be a string or a list of strings, not {stop!r:.80}")
    if len(stops) > MAX_STOPS or not all(0 < len(text) <= MAX_STOP_LENGTH for text in stops):
        raise ValueError(
            f"{name} takes up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_LENGTH:,} characters"
        )
    return tuple(stops)


def _biases(name: str, biases: Any) -> Mapping[int, float]:
    validate.instance(name, biases, Mapping, "a dict from token id to number")
    if len(biases) > MAX_BIASES:
        raise ValueError(f"{name} takes up to {MAX_BIASES:,} ids, not {len(biases):,}")
    checked = {}
    for key, bias in biases.items():
        token = validate.integer(f"a token id in {name}", key, least=0)
        is_ban = isinstance(bias, numbers.Real) and bias == -math.inf
        what = f"{name}[{token}] (-inf bans it)"
        checked[token] = -math.inf if is_ban else validate.number(what, bias, least=-math.inf)
    return FrozenDict(checked)
