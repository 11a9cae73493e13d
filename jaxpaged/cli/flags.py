"""The flags that mirror ``SamplingParams``, ``LLM`` and its ``chat``."""

import argparse
import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import jax

import jaxpaged as jp
from jaxpaged import LLM, validate
from jaxpaged.cli import policies
from jaxpaged.cli.prompt_file.json_files import read_document
from jaxpaged.cli.prompt_file.turns import to_tools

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


def _engine_flag(field: dataclasses.Field) -> dict[str, Any]:
    """Returns the ``argparse`` options of a field of ``EngineConfig``, which follow its type."""
    kinds = {get_origin(x) or x for x in get_args(field.type) or [field.type]}
    options: dict[str, Any] = {"help": field.metadata["help"]}
    if bool in kinds:
        return options | {"action": argparse.BooleanOptionalAction}
    if field.name in ("retention", "sparse"):
        return {"type": _policy, "help": f"{options['help']} {policies.HELP}"}
    return options | {"type": str if str in kinds else _json if Mapping in kinds else int}


_ONLY_IN_PYTHON = ("tokenizer", "copy_weights", "mesh")
ENGINE = {
    x.name: _engine_flag(x)
    for x in dataclasses.fields(jp.EngineConfig)
    if x.name not in _ONLY_IN_PYTHON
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
        options["mesh"] = jax.make_mesh((size,), ("model",), devices=jax.devices()[:size])
    return LLM(arguments.model, **options)
