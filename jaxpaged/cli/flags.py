"""The flags that mirror ``SamplingParams``, ``LLM`` and its ``chat``."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from jaxpaged import validate
from jaxpaged.api.llm import LLM
from jaxpaged.cli import policies
from jaxpaged.cli.prompt_file.json_files import read_document
from jaxpaged.cli.prompt_file.turns import to_tools
from jaxpaged.device.sharding import AXIS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_HELP = "a folder, a .gguf file, a hub id, or a GGUF on the hub such as owner/repo:Q4_K_M"


def _policy(text: str) -> Any:
    try:
        return policies.parse(text)
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not JSON ({error})") from None


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(variables := _json(text), dict):
        raise argparse.ArgumentTypeError(f'{text!r:.80} is not like {{"name": false}}')
    return variables


class _Tools(argparse.Action):
    """Also notes a file's path, as ``tools_file``, so that no output replaces it."""

    def __call__(self, _: Any, arguments: argparse.Namespace, text: Any, __: Any = None) -> None:
        try:
            if text.lstrip().startswith(("[", "{")):
                arguments.tools = to_tools("the text", text)
            else:
                arguments.tools_file = Path(text)
                arguments.tools = to_tools(text, read_document(Path(text)))
        except (OSError, ValueError) as error:
            raise argparse.ArgumentError(self, str(error)) from None


def _biases(text: str) -> dict[int, Any]:
    try:
        return {int(token): bias for token, bias in _json(text).items()}
    except (AttributeError, ValueError):
        raise argparse.ArgumentTypeError(f'{text!r:.80} is not like {{"13": -5}}') from None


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
    "skip_special_tokens": {
        "action": argparse.BooleanOptionalAction,
        "help": "leave them out of the text, as by default",
    },
    "min_tokens": {"type": int, "help": "no end token or stop before this many"},
    "repetition_penalty": {"type": float, "help": "over the prompt and the reply; 1 is off"},
    "presence_penalty": {"type": float, "help": "over the reply; 0 is off"},
    "frequency_penalty": {"type": float, "help": "over the reply; 0 is off"},
    "logit_bias": {"type": _biases, "help": 'numbers to add, by id, such as {"13": -5}'},
    "logprobs": {"type": int, "help": "write this many of the likeliest ids at each token"},
    "prompt_logprobs": {"type": int, "help": "the same for the prompt"},
    "json_schema": {"help": "JSON text of a schema that replies conform to"},
    "regex": {"help": "a pattern that replies match"},
    "choices": {"action": "append", "help": "one reply that is allowed; may be repeated"},
}
CHAT: dict[str, dict[str, Any]] = {
    "tools": {"action": _Tools, "help": "a JSON list of function schemas, or a file that has one"},
    "chat_template_kwargs": {"type": json_object, "help": 'such as {"enable_thinking": false}'},
    "continue_final_message": {"action": "store_true", "help": "go on from the last message"},
}
ENGINE: dict[str, dict[str, Any]] = {
    "revision": {"help": "a commit, branch or tag of a model on the hub"},
    "adapter": {"help": "a PEFT LoRA to merge in: a folder or a hub id"},
    "dtype": {"help": "float32, bfloat16 or float16"},
    "kv_dtype": {"help": "what the pools store"},
    "backend": {"help": "auto, pallas, native, xla or interpret"},
    "weights": {"help": "stored (as the file has them), float, int8 or int4"},
    "page_size": {"type": int, "help": "tokens a page"},
    "kv_memory": {"help": "the size of the pools, such as 2GiB"},
    "num_pages": {"type": _json, "help": 'N, or {"sliding": N, "global": M}'},
    "max_len": {"type": int, "help": "the longest sequence"},
    "max_seqs": {"type": int, "help": "the most sequences in a step"},
    "max_contexts": {"type": int, "help": "the most cached prefixes"},
    "chunk_size": {"type": int, "help": "the most tokens in a step"},
    "retention": {
        "type": _policy,
        "help": "keep-all, a policy such as 'TopTokens(256, SnapKV())', or module:name",
    },
    "sparse": {"type": _policy, "help": "such as 'Quest(64)'"},
    "prefix_cache": {"action": argparse.BooleanOptionalAction},
    "deterministic": {"action": "store_true", "help": "the same bits whatever the batch"},
    "overrides": {"type": _json, "help": 'config values, such as {"sliding_window": 64}'},
    "progress": {"action": argparse.BooleanOptionalAction, "help": "show what a wait is for"},
}


def add(parser: argparse.ArgumentParser, title: str, names: Iterable[str]) -> None:
    group = parser.add_argument_group(title)
    for name in names:
        options = (SAMPLING | CHAT | ENGINE)[name]
        group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **options)


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names if name in arguments}


def add_engine(parser: argparse.ArgumentParser) -> None:
    """All that ``load`` reads."""
    parser.add_argument("--model", default=DEFAULT_MODEL, help=MODEL_HELP)
    parser.add_argument("--devices", type=int, help="split the model over this many devices")
    add(parser, "engine", ENGINE)


def load(arguments: argparse.Namespace, **defaults: Any) -> LLM:
    options = defaults | given(arguments, ENGINE)
    if arguments.devices is not None:
        size = validate.integer("--devices", arguments.devices, most=jax.device_count())
        options["mesh"] = jax.make_mesh((size,), (AXIS,), devices=jax.devices()[:size])
    return LLM(arguments.model, **options)
