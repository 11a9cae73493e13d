"""The ``jaxpaged`` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import jax

from jaxpaged.cli import doctor, generate, plan
from jaxpaged.errors import CheckpointError, OutOfPages


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        _use_compilation_cache()
        return arguments.run(arguments) or 0
    except (CheckpointError, OutOfPages, OSError, RuntimeError, TypeError, ValueError) as error:
        print("jaxpaged:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxpaged: interrupted", file=sys.stderr)
        return 130


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxpaged", description="Paged attention for JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"generate": generate, "plan": plan, "doctor": doctor}.items():
        about = module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.configure(command)
    return parser


def _use_compilation_cache() -> None:
    """Compiling takes longer than most answers, so later runs reuse it."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxpaged"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
