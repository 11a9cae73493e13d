"""The flags that move a command's model to Ray's workers."""

import argparse
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence

import jax

import jaxpaged as jp
from jaxpaged import validate
from jaxpaged.cli.compilation_cache import use_compilation_cache
from jaxpaged.workers import cluster
from jaxpaged.workers.pool import InProcess, State, Workers

Start = Callable[[Callable[[], State]], Workers[State]]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Ray (pip install 'jaxpaged[ray]')").add_argument
    add("--ray", metavar="ADDRESS", help="local starts Ray here, and an address joins a cluster.")
    add("--workers", type=int, help="How many models to run: by default one for each GPU or node.")


def leave_gpus_to_workers(argv: Sequence[str]) -> None:
    """Keeps this process off the GPUs under ``--ray``. Parsing a flag may already start JAX."""
    if any(x.partition("=")[0] == "--ray" for x in argv):
        jax.config.update("jax_platforms", "cpu")


@contextlib.contextmanager
def joined(arguments: argparse.Namespace) -> Iterator[Start]:
    """Joins any cluster. Yields a function that gives workers, from what makes their state."""
    if arguments.ray is None:
        if arguments.workers is not None:
            raise ValueError("--workers counts Ray's workers: give --ray too, such as --ray local")
        yield InProcess
        return
    count, devices = arguments.workers, arguments.devices
    count = None if count is None else validate.integer("--workers", count)
    devices = 1 if devices is None else validate.integer("--devices", devices)
    for name in ("model", "adapter"):  # A worker may start in another folder.
        if (path := getattr(arguments, name, None)) and os.path.exists(path):
            setattr(arguments, name, os.path.abspath(path))
    draft = getattr(arguments, "speculate", None)
    if isinstance(draft, jp.Draft) and isinstance(draft.model, str) and os.path.exists(draft.model):
        arguments.speculate = jp.Draft(os.path.abspath(draft.model), draft.tokens)
    with cluster.connected(arguments.ray):
        from jaxpaged.workers.actors import Actors

        yield lambda make: Actors(functools.partial(_in_worker, make), count, devices)


def _in_worker(make_state: Callable[[], State]) -> State:
    use_compilation_cache()
    return make_state()
