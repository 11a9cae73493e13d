"""Answers one prompt, or a file of them."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tqdm import tqdm

from jaxpaged import LLM, RequestOutput, SamplingParams
from jaxpaged.cli import destination, flags, jobs, output
from jaxpaged.cli.jobs import Job
from jaxpaged.cli.prompt_file import Record, read_prompts
from jaxpaged.cli.resume import Earlier
from jaxpaged.cli.run_settings import Run
from jaxpaged.interrupts import deferred_interrupt


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", metavar="PROMPT", nargs="?")
    source.add_argument("--input", type=Path, help="a .jsonl, .json, .csv, .tsv or text file")
    parser.add_argument("--prompt-field", help="the input's field or column that has the prompt")
    parser.add_argument("--output", type=Path, help="write JSON Lines here")
    again = parser.add_mutually_exclusive_group()
    again.add_argument("--resume", action="store_true", help="skip what --output answers already")
    again.add_argument("--overwrite", action="store_true", help="replace what --output holds")
    parser.add_argument("--raw", action="store_true", help="continue the text: no chat template")
    flags.add(parser, "conversations", flags.CHAT)
    flags.add(parser, "sampling", flags.SAMPLING)
    flags.add_engine(parser)


def run(arguments: argparse.Namespace) -> None:
    SamplingParams(**flags.given(arguments, flags.SAMPLING))
    _check_flags(arguments)  # All that can be refused before the model loads, is.
    if not arguments.output or destination.is_stream(arguments.output):
        _generate(arguments, None)
        return
    with destination.claim(arguments.output):
        if not (arguments.resume or arguments.overwrite):
            destination.check_empty(arguments.output)
        _generate(arguments, arguments.output)


def _generate(arguments: argparse.Namespace, file: Path | None) -> None:
    """``file`` is the output, if that is an ordinary file, which a later run can go on from."""
    sampling, options = flags.given(arguments, flags.SAMPLING), flags.given(arguments, flags.ENGINE)
    all_jobs = functools.partial(_jobs, arguments)
    earlier = Earlier(file if file and arguments.resume and file.exists() else None)
    count, left = _count(all_jobs(), earlier, arguments.input)

    if not arguments.input:  # It starts sooner.
        options = {"max_seqs": min(sampling.get("n", 1), 64), "max_contexts": 0} | options
    llm = flags.load(arguments, **options)
    llm.check([0], llm.default_params(**sampling))  # So that no prompt is blamed for a flag.
    chat = flags.given(arguments, flags.CHAT)
    this_run = Run(llm, arguments.raw, sampling, chat) if file else None
    if this_run and arguments.resume:
        earlier.check_settings(this_run, all_jobs(), functools.partial(jobs.prompt_length, llm))
    jobs.check(llm, filter(earlier.leaves, all_jobs()))
    if not (arguments.input or arguments.output):
        _print_replies(llm, next(all_jobs()))
        return

    earlier.end_last_line()
    ahead = 2 * llm.settings["max_seqs"]
    is_quiet = options.get("progress") is False
    with (
        _writer(arguments.output, append=not (file and arguments.overwrite)) as write,
        tqdm(total=count, initial=count - left, unit="prompt", disable=is_quiet) as bar,
    ):
        _answer_all(llm, all_jobs(), ahead, earlier, this_run, write, bar.update)
    earlier.restore_order()


def _check_flags(arguments: argparse.Namespace) -> None:
    if not (arguments.input or arguments.prompt):
        raise ValueError("the prompt is empty: give it some text")
    if arguments.prompt_field and not arguments.input:
        raise ValueError("--prompt-field names a field of a file: give --input too")
    sources = arguments.input, getattr(arguments, "tools_file", None)
    if path := arguments.output:
        output.check_path(path, *sources)
        if arguments.resume and destination.is_stream(path):
            raise ValueError(f"--resume cannot read {path} back: give --output an ordinary file")
    elif arguments.resume or arguments.overwrite:
        raise ValueError("--resume and --overwrite act on an earlier output: give --output too")
    elif arguments.prompt and flags.given(arguments, ("logprobs", "prompt_logprobs")):
        raise ValueError("log-probabilities are written as JSON: give --output too")
    else:  # After `>> FILE`, each answer would be read as one more prompt.
        destination.check_not_read(Path("/dev/stdout"), *sources)


def _jobs(arguments: argparse.Namespace) -> Iterator[Job]:
    """Reads the input afresh, so that it is never held whole."""
    sampling, chat = flags.given(arguments, flags.SAMPLING), flags.given(arguments, flags.CHAT)
    records: Iterable[Record] = [Record("the prompt", {"prompt": arguments.prompt})]
    if arguments.input:
        hold_out = "continue_final_message" not in chat
        records = read_prompts(arguments.input, arguments.prompt_field, hold_out)
    for index, record in enumerate(records):
        yield jobs.make_job(index, record, arguments.raw, sampling, chat)


def _count(all_jobs: Iterable[Job], earlier: Earlier, source: Path) -> tuple[int, int]:
    """How many prompts there are, and how many are left. It checks what needs no model."""
    count = left = 0
    for job in all_jobs:
        earlier.check(job)
        count, left = count + 1, left + earlier.leaves(job)
    if not count:
        raise ValueError(f"{source} has no prompts: write one a line")
    earlier.check_count(count)
    return count, left


def _print_replies(llm: LLM, job: Job) -> None:
    params = llm.default_params(**job.sampling)
    if params.n > 1:
        [(_, result)] = llm.generate_each([job.prompt], params, **job.chat)
        print(*(reply.text for reply in result.outputs), sep="\n\n")
    else:
        for piece in llm.stream(job.prompt, params, **job.chat):
            print(piece, end="", flush=True)
        print()


def _writer(path: Path | None, append: bool) -> contextlib.AbstractContextManager[output.Write]:
    return output.to_file(path, append) if path else contextlib.nullcontext(output.to_stdout)


def _answer_all(
    llm: LLM,
    all_jobs: Iterable[Job],
    ahead: int,
    earlier: Earlier,
    this_run: Run | None,
    write: output.Write,
    advance: Callable[[], object],
) -> None:
    """Writes results in the input's order. If it is interrupted, those that were waiting follow."""
    lines = output.InOrder(write)

    def take(job: Job, result: RequestOutput) -> None:
        lines.add(job, list(output.lines_of(job, result, earlier.samples(job), this_run)))
        advance()

    try:
        jobs.answer(llm, map(lines.expect, filter(earlier.leaves, all_jobs)), ahead, take)
    finally:
        with deferred_interrupt():
            lines.stop_waiting()
