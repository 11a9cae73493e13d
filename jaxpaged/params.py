"""How a request samples, and when it stops."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from jaxpaged import validate

MAX_SAMPLES = 16_384
MAX_STOPS = 256
MAX_STOP_LENGTH = 4_096


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The defaults filter nothing. Filters apply in this order: temperature, top-k, top-p, min-p.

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

    def __post_init__(self) -> None:
        checked = {
            "max_tokens": validate.integer("max_tokens", self.max_tokens),
            "temperature": _real("temperature", self.temperature, math.inf, "0 is greedy"),
            "top_k": validate.integer("top_k (0 is off)", self.top_k, least=0),
            "top_p": _real("top_p", self.top_p, 1, "1 is off"),
            "min_p": _real("min_p", self.min_p, 1, "0 is off"),
            "n": validate.integer("n", self.n, most=MAX_SAMPLES),
            "first_sample": validate.integer("first_sample", self.first_sample, 0, 2**30),
            "stop": _stops(self.stop),
            "stop_token_ids": _ids(self.stop_token_ids),
        }
        if self.seed is not None:
            checked["seed"] = validate.integer("seed", self.seed, least=0, most=2**64 - 1)
        if not (self.logits_processor is None or callable(self.logits_processor)):
            raise TypeError("logits_processor must be one function (generated_ids, count, logits)")
        if self.top_p == 0:
            raise ValueError("top_p=0 would leave no token: use temperature=0 for greedy decoding")
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def _real(name: str, value: Any, most: float, hint: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r:.80}")
    if not (0 <= float(value) <= most and math.isfinite(value)):
        wanted = "a finite number, 0 or more" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{name} is {value}, but must be {wanted} ({hint})")
    return float(value)


def _ids(ids: Any) -> tuple[int, ...]:
    listed = sorted(ids) if isinstance(ids, set | frozenset) else ids
    return tuple(validate.token_ids("stop_token_ids", listed).tolist())


def _stops(stop: Any) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(text, str) for text in stops):
        raise TypeError(f"stop must be a string or a list of strings, not {stop!r:.80}")
    if len(stops) > MAX_STOPS or not all(0 < len(text) <= MAX_STOP_LENGTH for text in stops):
        raise ValueError(
            f"stop takes up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_LENGTH:,} characters"
        )
    return tuple(stops)
