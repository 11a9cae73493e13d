"""Answers one prompt, or a file of them."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from jaxpaged import LLM, RequestOutput, SamplingParams
from jaxpaged.cli import flags, on_ray, output_file, prompts, prompts_on_ray
from jaxpaged.cli.prompt_file import Record, read_prompts
from jaxpaged.cli.prompt_file.turns import read_tools
from jaxpaged.cli.prompts import Request
from jaxpaged.cli.resume import EarlierOutput
from jaxpaged.cli.run_settings import RunSettings
from jaxpaged.records import writing
from jaxpaged.workers.pool import InProcess


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", metavar="PROMPT", nargs="?")
    source.add_argument("--input", type=Path, help="A .jsonl, .json, .csv, .tsv or text file.")
    parser.add_argument("--prompt-field", help="The input's field or column that has the prompt.")
    parser.add_argument("--output", type=Path, help="Writes JSON Lines here.")
    again = parser.add_mutually_exclusive_group()
    again.add_argument("--resume", action="store_true", help="Skips what --output answers already.")
    again.add_argument("--overwrite", action="store_true", help="Replaces what --output holds.")
    parser.add_argument("--raw", action="store_true", help="Uses no chat template.")
    flags.add(parser, "conversations", flags.CHAT)
    flags.add(parser, "sampling (repeat --stop or --choices for several)", flags.SAMPLING)
    on_ray.add_flags(parser)
    flags.add_engine(parser)


def run(arguments: argparse.Namespace) -> None:
    _check_flags(arguments)
    file = None if not (path := arguments.output) or output_file.is_stream(path) else path
    must_be_empty = not (arguments.resume or arguments.overwrite)
    remedy = "go on from it with --resume, replace it with --overwrite"
    output = arguments.output or sys.stdout  # Now, since under Ray that name means stderr.
    with (
        writing.locked(file, must_be_empty, remedy) if file else contextlib.nullcontext(),
        on_ray.joined(arguments) as start,
    ):
        _generate(arguments, output, file, start)


def _check_flags(arguments: argparse.Namespace) -> None:
    SamplingParams(**flags.given(arguments, flags.SAMPLING))
    if not (arguments.input or arguments.prompt):
        raise ValueError("the prompt is empty: give it some text")
    if arguments.prompt_field and not arguments.input:
        raise ValueError("--prompt-field names a field of a file: give --input too")
    if arguments.ray is not None and not arguments.input:
        raise ValueError("--ray deals out a file of prompts: give --input too")
    if path := arguments.output:
        if arguments.resume and output_file.is_stream(path):
            raise ValueError(f"--resume cannot read {path} back: give --output an ordinary file")
    elif arguments.resume or arguments.overwrite:
        raise ValueError("--resume and --overwrite act on an earlier output: give --output too")
    elif arguments.prompt and flags.given(arguments, ("logprobs", "prompt_logprobs")):
        raise ValueError("log-probabilities are written as JSON: give --output too")
    inputs = arguments.input or "", getattr(arguments, "tools", "")
    if path:
        output_file.check_path(path, *inputs)
    else:  # After `>> FILE`, each answer would be read as one more prompt.
        output_file.check_not_read(Path("/dev/stdout"), *inputs)


def _generate(
    arguments: argparse.Namespace, output: Path | TextIO, file: Path | None, start: on_ray.Start
) -> None:
    """Checks every request, and then answers them. ``file`` is the output, if it can be resumed."""
    sampling, chat = flags.given(arguments, flags.SAMPLING), flags.given(arguments, flags.CHAT)
    if "tools" in chat:
        chat["tools"] = read_tools(chat["tools"])

    def requests() -> Iterator[Request]:  # Each pass reads the input again, so none holds it whole.
        records: Iterable[Record] = [Record("the prompt", {"prompt": arguments.prompt})]
        if arguments.input:
            hold_out = "continue_final_message" not in chat
            records = read_prompts(arguments.input, arguments.prompt_field, hold_out)
        for index, record in enumerate(records):
            yield prompts.make_request(index, record, arguments.raw, sampling, chat)

    earlier = EarlierOutput(file if file and arguments.resume and file.exists() else None)
    count = answered = 0
    for request in requests():  # These checks need no model.
        earlier.check_prompt(request)
        count, answered = count + 1, answered + (not earlier.missing_samples(request))
    if not count:
        raise ValueError(f"{arguments.input} has no prompts: write one a line")
    earlier.check_count(count)

    small = {"max_seqs": min(sampling.get("n", 1), 64), "max_contexts": 0}  # It starts sooner.
    workers = start(functools.partial(flags.load, arguments, **({} if arguments.input else small)))
    workers.agreed(functools.partial(_check_sampling, sampling))
    settings = None
    if file:
        settings = workers.agreed(lambda llm: RunSettings(llm, arguments.raw, sampling, chat))
    to_check = ((x, bool(earlier.missing_samples(x))) for x in requests())
    for request, length in prompts.prompt_lengths(workers, to_check):
        if settings:
            earlier.check_settings(request, length, settings)
    if isinstance(workers, InProcess) and not (arguments.input or arguments.output):
        return _print_replies(workers.state(), next(requests()))

    def write(request: Request, result: RequestOutput) -> None:
        missing = earlier.missing_samples(request)
        lines = prompts.output_lines(request, result, settings)
        write_lines([line for line in lines if line["sample"] in missing])

    earlier.prepare_to_append()
    append, is_quiet = not (file and arguments.overwrite), not getattr(arguments, "progress", True)
    with (
        writing.line_writer(output, append, output_file.RESUME) as write_lines,
        tqdm(total=count, initial=answered, unit="prompt", disable=is_quiet) as bar,
    ):
        left = filter(earlier.missing_samples, requests())
        if isinstance(workers, InProcess):
            prompts.run_in_order(workers.state(), left, write, bar.update)
        else:
            prompts_on_ray.run_in_order(workers, left, count - answered, write, bar.update)
    earlier.restore_order()


def _check_sampling(sampling: dict[str, Any], llm: LLM) -> None:
    """Raises if the flags do not suit the model, so that no prompt is blamed for them."""
    llm.check([0], llm.default_params(**sampling))


def _print_replies(llm: LLM, request: Request) -> None:
    params = llm.default_params(**request.sampling)
    if params.n > 1:
        [(_, result)] = llm.generate_each([request.prompt], params, **request.chat)
        print(*(reply.text for reply in result.outputs), sep="\n\n")
    else:
        for piece in llm.stream(request.prompt, params, **request.chat):
            print(piece, end="", flush=True)
        print()
