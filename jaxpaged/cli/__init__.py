"""The ``jaxpaged`` command. Slow imports wait until ``main`` is ready for Ctrl-C."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import jaxpaged as jp
from jaxpaged.cli import interrupts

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
    from jaxpaged.cli import evaluate, generate, plan, serve

    parser = _Parser(prog="jaxpaged", description="Paged attention for JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    modules = {"generate": generate, "serve": serve, "eval": evaluate, "plan": plan}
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parser.parse_args(argv)
        _use_compilation_cache()
        return arguments.run(arguments) or 0
    finally:
        print(end="", flush=True)  # A closed pipe shows only now, if the text was short.


def _use_compilation_cache() -> None:
    """Keeps compiled programs for later runs, since compiling takes longer than most answers."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxpaged"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
