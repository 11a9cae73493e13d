"""The flags that mirror ``SamplingParams`` and ``LLM``."""

import argparse
import json
from collections.abc import Iterable
from typing import Any

from jaxpaged.cache.retention import KeepAll, KeepWindow, Retention

_POLICIES = {"keep-window": KeepWindow(), "keep-all": KeepAll()}


def _policy(name: str) -> Retention:
    if name not in _POLICIES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(_POLICIES)}")
    return _POLICIES[name]


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not JSON ({error})") from None


# Each flag is the keyword of that name. One that is not given keeps the keyword's default.
SAMPLING: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "help": "the most tokens in a reply"},
    "temperature": {"type": float, "help": "0 is greedy"},
    "top_k": {"type": int, "help": "0 is off"},
    "top_p": {"type": float, "help": "1 is off"},
    "min_p": {"type": float, "help": "0 is off"},
    "n": {"type": int, "help": "samples for each prompt"},
    "seed": {"type": int},
    "first_sample": {"type": int, "help": "the index of the first sample"},
    "stop": {"action": "append", "help": "a string that ends a reply; may be repeated"},
    "stop_token_ids": {"type": lambda text: [int(x) for x in text.split(",")], "metavar": "ID,ID"},
    "ignore_eos": {"action": "store_true", "help": "go on past the model's end tokens"},
}
ENGINE: dict[str, dict[str, Any]] = {
    "dtype": {"help": "float32, bfloat16 or float16"},
    "kv_dtype": {"help": "what the pools store"},
    "backend": {"help": "auto, pallas, xla or interpret"},
    "page_size": {"type": int, "help": "tokens a page"},
    "kv_memory": {"help": "the size of the pools, such as 2GiB"},
    "num_pages": {"type": _json, "help": 'N, or {"sliding": N, "global": M}'},
    "max_len": {"type": int, "help": "the longest sequence"},
    "max_seqs": {"type": int, "help": "the most sequences in a step"},
    "max_contexts": {"type": int, "help": "the most cached prefixes"},
    "chunk_size": {"type": int, "help": "the most tokens in a step"},
    "retention": {"type": _policy, "metavar": "|".join(_POLICIES)},
    "prefix_cache": {"action": argparse.BooleanOptionalAction},
    "deterministic": {"action": "store_true", "help": "the same bits whatever the batch"},
    "overrides": {"type": _json, "help": 'config values, such as {"sliding_window": 64}'},
}


def add(parser: argparse.ArgumentParser, title: str, names: Iterable[str]) -> None:
    group = parser.add_argument_group(title)
    for name in names:
        options = (SAMPLING | ENGINE)[name]
        group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **options)


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names if name in arguments}
