"""Says how much memory a model's weights and pools need, and reads no weights."""

import argparse

import jaxpaged as jp
from jaxpaged.cli import flags

_WITHOUT_EFFECT = {"backend", "prefix_cache", "deterministic", "progress"}
_SETTINGS = {name: x for name, x in flags.ENGINE.items() if name not in _WITHOUT_EFFECT}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument(
        "--devices", type=int, default=1, help="The devices to split the model over."
    )
    parser.add_argument("--gpu-memory", help="Plans for GPUs of this size, such as 80GiB.")
    parser.add_argument("--memory-share", type=float, help="The share of that which JAX may use.")
    flags.add(parser, "engine", _SETTINGS)


def run(arguments: argparse.Namespace) -> None:
    names = ["devices", "gpu_memory", "memory_share", *_SETTINGS]
    print(jp.plan(arguments.model, **flags.given(arguments, names)))
