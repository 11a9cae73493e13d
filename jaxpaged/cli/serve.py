"""Serves a model over OpenAI's HTTP API."""

import argparse
import functools
import os
import re

from jaxpaged import validate
from jaxpaged.cli import extras, flags
from jaxpaged.server.limits import Limits

KEY_VARIABLE = "JAXPAGED_API_KEY"
_DAY = 86_400
_COUNTS = {
    "max_queue": (1024, "requests under way"),
    "max_choices": (256, "n times the prompts of one request"),
    "max_unsent": (16_384, "tokens that wait for a stream's reader"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (%(default)s)")
    about = f"a key that clients may send; repeat it for more, or list them in {KEY_VARIABLE}"
    add("--api-key", action="extend", nargs="+", default=[], metavar="KEY", help=about)
    about = "serve other machines with no key"
    add("--allow-keyless", action="store_true", help=about)
    add("--served-model-name", help="what requests call the model; by default as --model")
    about = "seconds for the requests under way to end after SIGTERM (%(default)s)"
    add("--shutdown-timeout", type=float, default=30, help=about)
    add = parser.add_argument_group("limits").add_argument
    add("--max-body", default="16MiB", help="the size of a request (%(default)s)")
    for name, (default, about) in _COUNTS.items():
        add(_flag(name), type=int, default=default, help=f"{about} (%(default)s)")
    flags.add_engine(parser)


def run(arguments: argparse.Namespace) -> None:
    with extras.needing("serve"):
        from jaxpaged.server import launcher
        from jaxpaged.server.access import Access

    # As from a variable that was not set.
    if not all(value.strip() for value in (*arguments.api_key, arguments.host)):
        raise ValueError(
            "--api-key and --host cannot be empty: give a value, or leave the flag out"
        )
    counts = {name: validate.integer(_flag(name), getattr(arguments, name)) for name in _COUNTS}
    limits = Limits(max_body=validate.byte_size("--max-body", arguments.max_body), **counts)
    timeout = validate.number("--shutdown-timeout", arguments.shutdown_timeout, most=_DAY)
    keys = arguments.api_key or re.split("[,\n]", os.environ.get(KEY_VARIABLE, ""))
    access = Access(filter(None, map(str.strip, keys)), arguments.host, arguments.allow_keyless)
    name = arguments.served_model_name or arguments.model
    port = validate.integer("--port", arguments.port, least=0, most=65_535)
    with launcher.listen(arguments.host, port, access) as listener:
        load = functools.partial(flags.load, arguments)
        launcher.serve(listener, load, name, access, limits, timeout)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
