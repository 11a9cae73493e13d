"""Serves a model over OpenAI's HTTP API."""

import argparse
import os
import re

from jaxpaged import validate
from jaxpaged.cli import flags
from jaxpaged.errors import needs_extra

KEY_VARIABLE = "JAXPAGED_API_KEY"
_COUNTS = {
    "max_queue": (1024, "The most requests under way"),
    "max_choices": (256, "The most replies to one request"),
    "max_unsent": (16_384, "The most tokens that wait for a stream's reader"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="The address to listen on (%(default)s).")
    add("--port", type=int, default=8000, help="0 takes a free one (%(default)s).")
    about = f"A key that clients may send. Repeat it for more, or list them in {KEY_VARIABLE}."
    add("--api-key", action="extend", nargs="+", default=[], metavar="KEY", help=about)
    add("--allow-keyless", action="store_true", help="Serves other machines with no key.")
    add("--served-model-name", help="What requests call the model; by default as --model.")
    about = "The seconds that requests get to finish after SIGTERM (%(default)s)."
    add("--shutdown-timeout", type=float, default=30, help=about)
    add("--max-body", default="16MiB", help="The largest request (%(default)s).")
    for name, (default, about) in _COUNTS.items():
        add(flags.spelled(name), type=int, default=default, help=f"{about} (%(default)s).")
    flags.add_engine(parser)


def run(arguments: argparse.Namespace) -> None:
    with needs_extra("serve"):
        from jaxpaged.server import launcher
        from jaxpaged.server.access import Access
        from jaxpaged.server.service import Limits

    if not all(x.strip() for x in (*arguments.api_key, arguments.host)):  # As from an unset $KEY.
        raise ValueError("--api-key and --host cannot be empty: give a value, or omit the flag")
    counts = {x: validate.integer(flags.spelled(x), getattr(arguments, x)) for x in _COUNTS}
    limits = Limits(max_body=validate.byte_size("--max-body", arguments.max_body), **counts)
    timeout = validate.number("--shutdown-timeout", arguments.shutdown_timeout, most=86_400)
    keys = arguments.api_key or re.split("[,\n]", os.environ.get(KEY_VARIABLE, ""))
    access = Access(filter(None, map(str.strip, keys)), arguments.host, arguments.allow_keyless)
    name = arguments.served_model_name or arguments.model
    port = validate.integer("--port", arguments.port, least=0, most=65_535)
    with launcher.listen(arguments.host, port, access) as listener:
        launcher.serve(listener, lambda: flags.load(arguments), name, access, limits, timeout)
