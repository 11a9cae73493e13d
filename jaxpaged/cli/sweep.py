"""Scores cache methods on RULER or on your own rows, against the bytes that they hold."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jaxpaged as jp
from jaxpaged import validate
from jaxpaged.cli import flags, on_ray
from jaxpaged.sweeps import run as sweeping
from jaxpaged.sweeps.answering import Answerer
from jaxpaged.sweeps.folder import LINES
from jaxpaged.sweeps.model_facts import ModelFacts
from jaxpaged.sweeps.plan import Plan
from jaxpaged.sweeps.sources import hub_name
from jaxpaged.sweeps.tasks import DEFAULT_COUNT, DEFAULT_LENGTH, TASKS, known_tasks
from jaxpaged.sweeps.variants import Keep, Variant, variants_of
from jaxpaged.warning import warn

# A sweep shares its work by forks. A reused prefix would make the rounding of one row depend on
# the rows before it, and so on the worker that it is dealt to.
_ENGINE_DEFAULTS = {"prefix_cache": False}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--method",
        action="append",
        default=[],
        metavar="'TopTokens(keep, SnapKV())'",
        help="A method, or module:function from keep to one. Repeat it. The full cache runs too.",
    )
    add(
        "--keep",
        type=_keeps,
        default="0.5,0.25,0.1",
        help="What keep stands for: %(default)s. Write negative ones as --keep=-4,-2.",
    )
    add(
        "--kv-dtype",
        type=_kv_dtypes,
        action="extend",
        dest="kv_dtypes",
        default=[],
        metavar="int8,int8/int4,int4",
        help="Formats of the pools. The full cache and every method run in each of them too.",
    )
    add("--task", help=f"Names with commas between: ruler (the default), {', '.join(TASKS)}.")
    add("--data", help="A file of rows, or a dataset on the hub as owner/name[:config].")
    add("--length", type=int, help=f"A generated row's tokens, with its reply: {DEFAULT_LENGTH}.")
    add("--rows", type=int, help=f"The rows of each task: {DEFAULT_COUNT}, or all of --data.")
    add("--seed", type=int, help="Seeds the generated rows.")
    add("--see-question", action="store_true", help="Compresses with the question in view.")
    add("--output", type=Path, required=True, help="A folder for the results, or to go on in.")
    on_ray.add_flags(parser)
    flags.add_engine(parser, without={"kv_dtype"})


def run(arguments: argparse.Namespace) -> int:
    variants = variants_of(arguments.method, arguments.keep, arguments.kv_dtypes)
    _check_flags(arguments)
    with on_ray.joined(arguments) as start, _plan(arguments, variants) as plan:
        workers = start(functools.partial(_answerer, arguments, variants))
        result = sweeping.run(plan, workers, arguments.output.expanduser(), arguments.model)
    print(result)
    if result.failed:
        first = next(line for line in result.lines if "error" in line)
        where = f"{first['method']} on row {first['row']} of {first['task']}"
        raise RuntimeError(
            f"{result.failed:,} answers failed, and {arguments.output / LINES} has each one's "
            f"error. The first is {where}: {first['error']}"
        )
    return 0


def _check_flags(arguments: argparse.Namespace) -> None:
    for name in ("rows", "length"):
        if (value := getattr(arguments, name)) is not None:
            validate.integer(f"--{name}", value)
    if arguments.data is None:
        known_tasks(arguments.task or "ruler")


def _plan(arguments: argparse.Namespace, variants: list[Variant]) -> Plan:
    config = jp.EngineConfig(**flags.given(arguments, flags.ENGINE))
    facts, see_question = ModelFacts.read(arguments.model, config), arguments.see_question
    if arguments.data is not None:
        return Plan(facts, variants, _data(arguments), see_question, arguments.task, arguments.rows)
    facts.check_length(length := arguments.length or DEFAULT_LENGTH)  # Before any text is made.
    sizes = {
        "length": length,
        "count": arguments.rows or DEFAULT_COUNT,
        "seed": arguments.seed or 0,
    }
    rows = jp.TaskRows(facts.tokenizer, arguments.task or "ruler", **sizes)
    return Plan(facts, variants, rows, see_question)


def _data(arguments: argparse.Namespace) -> str:
    """Returns ``--data``. On the hub, RULER's rows have a config for each length."""
    unused = {"--length": arguments.length, "--seed": arguments.seed}
    data, on_hub = arguments.data, hub_name(arguments.data)
    if on_hub and not on_hub["config"] and arguments.length:
        data += f":{unused.pop('--length')}"
    for flag in [flag for flag, value in unused.items() if value is not None]:
        warn(f"{flag} does nothing here, since the rows of --data are taken as they are")
    return data


def _answerer(arguments: argparse.Namespace, variants: list[Variant]) -> Answerer:
    return Answerer(flags.load(arguments, **_ENGINE_DEFAULTS), variants, arguments.see_question)


def _kv_dtypes(text: str) -> list[Any]:
    return [flags.kv_dtype(text)] if "{" in text else [x.strip() for x in text.split(",")]


def _keeps(text: str) -> list[Keep]:
    try:
        return [int(x) if x.strip().isdecimal() else float(x) for x in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not numbers, such as 0.5,0.1") from None
