"""What the commands share: the flags of ``LLM`` and ``SamplingParams``, and loading the model."""

import argparse
import dataclasses
import inspect
import re
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, get_args, get_origin

import jax

import jaxpaged as jp
from jaxpaged import method_text, validate
from jaxpaged.records.json_files import parse_json

Flags = dict[str, dict[str, Any]]  # The options of `add_argument`, by the name of a keyword.

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_HELP = "A folder, a .gguf file, a hub id, or a GGUF on the hub such as owner/repo:Q4_K_M."


def _argument_type(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wraps a parser, so that ``argparse`` shows its message and not just "invalid value"."""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except (TypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def _id(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{text!r:.80} is not a token id, such as 13")
    return int(text)


_json = _argument_type(lambda text: parse_json(f"{text!r:.80}", text))
json_object = _argument_type(lambda text: validate.instance("it", _json(text), dict, "an object"))
_biases = _argument_type(lambda text: {_id(k): x for k, x in json_object(text).items()})
_ids = _argument_type(lambda text: [_id(x) for x in text.split(",")])
kv_dtype = _argument_type(lambda text: _json(text) if "{" in text else text)

_ONLY_IN_PYTHON = {"tokenizer", "copy_weights", "mesh", "logits_processor", "suppress_tokens"}
_ONLY_IN_PYTHON |= {"parallel_tool_calls", "parse_tool_calls"}
_PARSERS = {str: str, Mapping: _json, float: float}  # The first that a field allows applies.
# These flags do not follow from their fields' types.
_SPECIAL: Flags = {
    "retention": {
        "type": _argument_type(method_text.parse),
        "metavar": "'TopTokens(256, SnapKV())'",
    },
    "kv_dtype": {"type": kv_dtype},
    "sparse": {"type": _argument_type(method_text.parse), "metavar": "'Quest(64)'"},
    "speculate": {
        "type": _argument_type(method_text.parse_drafter),
        "metavar": "ngram|MODEL|module:function",
    },
    "stop": {"action": "append"},
    "choices": {"action": "append"},
    "stop_token_ids": {"type": _ids, "metavar": "ID,ID"},
    "logit_bias": {"type": _biases, "metavar": "'{\"13\": -5}'"},
    "ignore_eos": {"action": "store_true"},
}


def _flags_of(record: type) -> Flags:
    """Returns a flag for each field of a dataclass, with the help that its docstring gives."""
    docstring, flags = (inspect.getdoc(record) or "").replace("``", ""), {}
    helps = dict(re.findall(r"\n +(\w+): (.+(?:\n {8}.+)*)", docstring))
    for field in dataclasses.fields(record):
        kinds = {get_origin(x) or x for x in get_args(field.type) or [field.type]}
        parse = next((_PARSERS[x] for x in _PARSERS if x in kinds), int)
        usual = {"action": argparse.BooleanOptionalAction} if bool in kinds else {"type": parse}
        flags[field.name] = {"help": helps.get(field.name), **_SPECIAL.get(field.name, usual)}
    return {name: options for name, options in flags.items() if name not in _ONLY_IN_PYTHON}


ENGINE = _flags_of(jp.EngineConfig)
SAMPLING = _flags_of(jp.SamplingParams)
CHAT: Flags = {
    "tools": {"help": "A JSON list of function schemas, or a file that has one."},
    "chat_template_kwargs": {
        "type": json_object,
        "help": 'The template\'s variables, such as {"enable_thinking": false}.',
    },
    "continue_final_message": {"action": "store_true", "help": "Goes on from the last message."},
}


def spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add(parser: argparse.ArgumentParser, title: str, flags: Flags) -> None:
    """Adds a group of flags. One with no default is absent from the arguments unless given."""
    group = parser.add_argument_group(title, argument_default=argparse.SUPPRESS)
    for name, options in flags.items():
        group.add_argument(spelled(name), **options)


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names if name in arguments}


def add_engine(parser: argparse.ArgumentParser, without: Container[str] = ()) -> None:
    """Adds the flags that ``load`` reads, but for those that a command spells itself."""
    parser.add_argument("--model", default=DEFAULT_MODEL, help=MODEL_HELP)
    parser.add_argument("--devices", type=int, help="Splits the model over this many devices.")
    wanted = {name: options for name, options in ENGINE.items() if name not in without}
    add(parser, "engine (a policy is keep-all, as in Python, or module:name)", wanted)


def load(arguments: argparse.Namespace, **defaults: Any) -> jp.LLM:
    options = defaults | given(arguments, ENGINE)
    if arguments.devices is not None:
        size = validate.integer("--devices", arguments.devices, most=jax.device_count())
        options["mesh"] = jax.make_mesh((size,), ("model",), devices=jax.devices()[:size])
    return jp.LLM(arguments.model, **options)
