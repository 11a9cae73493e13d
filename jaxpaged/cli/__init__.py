"""The ``jaxpaged`` command. Slow imports wait until ``main`` is ready for Ctrl-C."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import jaxpaged as jp
from jaxpaged.cli import interrupts
from jaxpaged.cli.compilation_cache import use_compilation_cache

_CLOSED_PIPE = 141  # What a shell reports for a program that SIGPIPE ended.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    with interrupts.exit_at_once():
        parser = make_parser()
    try:
        with interrupts.raise_as_interrupt():
            return _run(parser, argv)
    except BrokenPipeError:
        # Or Python would try the unwritten text again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        print("jaxpaged:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return interrupts.report()


def make_parser() -> argparse.ArgumentParser:
    from jaxpaged.cli import evaluate, generate, plan, serve, sweep

    parser = _Parser(prog="jaxpaged", description="Paged attention for JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    modules = {"generate": generate, "sweep": sweep, "serve": serve, "eval": evaluate, "plan": plan}
    for name, module in modules.items():
        about = module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.configure(command)
    about = "Says which backend runs here and why, and checks each kernel against the reference."
    doctor = commands.add_parser("doctor", help=about, description=about)
    doctor.set_defaults(run=lambda _: 0 if jp.doctor() else 1)
    return parser


def _run(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    from jaxpaged.cli.on_ray import leave_gpus_to_workers

    leave_gpus_to_workers(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parser.parse_args(argv)
        use_compilation_cache()
        return arguments.run(arguments) or 0
    finally:
        print(end="", flush=True)  # A closed pipe shows only now, if the text was short.
