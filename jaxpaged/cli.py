"""The ``jaxpaged`` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxpaged.cache.retention import KeepAll, KeepWindow
from jaxpaged.engine.llm import LLM
from jaxpaged.errors import CheckpointError, OutOfPages
from jaxpaged.params import SamplingParams

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_POLICIES = {"keep-window": KeepWindow(), "keep-all": KeepAll()}

# Each flag is the keyword of that name. One that is not given keeps the keyword's default.
_SAMPLING_FLAGS: dict[str, dict[str, Any]] = {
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
_ENGINE_FLAGS: dict[str, dict[str, Any]] = {
    "dtype": {"help": "float32, bfloat16 or float16"},
    "kv_dtype": {"help": "what the pools store"},
    "backend": {"help": "auto, pallas, xla or interpret"},
    "page_size": {"type": int, "help": "tokens a page"},
    "kv_memory": {"help": "the size of the pools, such as 2GiB"},
    "num_pages": {"type": json.loads, "help": 'N, or {"sliding": N, "global": M}'},
    "max_len": {"type": int, "help": "the longest sequence"},
    "max_seqs": {"type": int, "help": "the most sequences in a step"},
    "max_contexts": {"type": int, "help": "the most cached prefixes"},
    "chunk_size": {"type": int, "help": "the most tokens in a step"},
    "retention": {"choices": list(_POLICIES)},
    "prefix_cache": {"action": argparse.BooleanOptionalAction},
    "deterministic": {"action": "store_true", "help": "the same bits whatever the batch"},
    "overrides": {"type": json.loads, "help": 'config values, such as {"sliding_window": 64}'},
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        _use_compilation_cache()
        arguments.run(arguments)
    except (CheckpointError, OutOfPages, OSError, TypeError, ValueError) as error:
        print("jaxpaged:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxpaged: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxpaged", description="Paged attention for JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    generate = commands.add_parser("generate", help="answer a prompt", allow_abbrev=False)
    generate.set_defaults(run=_generate)
    generate.add_argument("prompt", metavar="PROMPT")
    generate.add_argument("--model", default=DEFAULT_MODEL, help="a hub id or a folder")
    generate.add_argument(
        "--raw", action="store_true", help="continue the text, with no chat template"
    )
    for title, flags in (("sampling", _SAMPLING_FLAGS), ("engine", _ENGINE_FLAGS)):
        group = generate.add_argument_group(title)
        for name, options in flags.items():
            group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **options)
    return parser


def _given(arguments: argparse.Namespace, flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in flags}


def _generate(arguments: argparse.Namespace) -> None:
    sampling, options = _given(arguments, _SAMPLING_FLAGS), _given(arguments, _ENGINE_FLAGS)
    SamplingParams(**sampling)  # Refuses a bad value before the model loads.
    if not arguments.prompt:
        raise ValueError("the prompt is empty: give it some text")
    if "retention" in options:
        options["retention"] = _POLICIES[options["retention"]]
    llm = LLM(arguments.model, **options)
    params = llm.default_params(**sampling)
    messages = [{"role": "user", "content": arguments.prompt}]
    prompt = llm.encode(arguments.prompt if arguments.raw else messages)
    if params.n > 1:
        print(*(output.text for output in llm.generate(prompt, params)[0].outputs), sep="\n\n")
        return
    for piece in llm.stream(prompt, params):
        print(piece, end="", flush=True)
    print()


def _use_compilation_cache() -> None:
    """Compiling takes longer than most answers, so later runs reuse it."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxpaged"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
