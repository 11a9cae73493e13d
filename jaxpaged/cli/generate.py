"""Answers one prompt, or a file of them."""

import argparse
import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import jax
from tqdm import tqdm

from jaxpaged import validate
from jaxpaged.cli import flags
from jaxpaged.engine.guard import deferred_interrupt
from jaxpaged.engine.llm import LLM
from jaxpaged.engine.outputs import RequestOutput
from jaxpaged.errors import OutOfPages
from jaxpaged.io.prompt_file import read_prompts
from jaxpaged.params import SamplingParams
from jaxpaged.sharding import AXIS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Record = dict[str, Any]


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", metavar="PROMPT", nargs="?")
    source.add_argument(
        "--input", type=Path, help="a prompt a line, or a .jsonl file with prompt or messages"
    )
    parser.add_argument("--output", type=Path, help="write JSON Lines here")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id, a folder or a .gguf file")
    parser.add_argument("--raw", action="store_true", help="continue the text: no chat template")
    parser.add_argument("--devices", type=int, help="split the model over this many devices")
    flags.add(parser, "sampling", flags.SAMPLING)
    flags.add(parser, "engine", flags.ENGINE)


def run(arguments: argparse.Namespace) -> None:
    sampling, options = flags.given(arguments, flags.SAMPLING), flags.given(arguments, flags.ENGINE)
    samples = SamplingParams(**sampling).n  # All that can be refused before the model loads, is.
    records: Callable[[], Iterable[tuple[str, Record]]]
    if arguments.input:
        records = functools.partial(read_prompts, arguments.input)
    elif arguments.prompt:
        records = {"the prompt": {"prompt": arguments.prompt}}.items
        options = {"max_seqs": min(samples, 64), "max_contexts": 0} | options  # Starts sooner.
    else:
        raise ValueError("the prompt is empty: give it some text")
    if not (count := sum(1 for _ in records())):
        raise ValueError(f"{arguments.input} has no prompts: write one a line")
    if arguments.output:
        _check_output(arguments.output, arguments.input)

    if arguments.devices is not None:
        size = validate.integer("--devices", arguments.devices, most=jax.device_count())
        options["mesh"] = jax.make_mesh((size,), (AXIS,), devices=jax.devices()[:size])
    llm = LLM(arguments.model, **options)
    params = llm._inputs.params(llm.default_params(**sampling))
    encode = functools.partial(_encode, llm, arguments.raw)
    for where, record in records():
        prompt = encode(where, record)
    if arguments.input or arguments.output:
        with _open(arguments.output) as file, tqdm(total=count, unit="prompt") as progress:
            _answer_all(llm, params, records(), encode, file, progress)
    elif params.n > 1:
        print(*(output.text for output in llm.generate(prompt, params)[0].outputs), sep="\n\n")
    else:
        for piece in llm.stream(prompt, params):
            print(piece, end="", flush=True)
        print()


def _check_output(output: Path, source: Path | None) -> None:
    if source and output.exists() and output.samefile(source):
        raise ValueError(f"--output {output} is the input file: choose another name")
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"--output {output} must name a file in a folder that exists")


def _open(output: Path | None) -> contextlib.AbstractContextManager[TextIO]:
    if output is None:
        return contextlib.nullcontext(sys.stdout)
    return output.open("w", encoding="utf-8", errors="backslashreplace", newline="\n")


def _encode(llm: LLM, raw: bool, where: str, record: Record) -> list[int]:
    prompt = record.get("prompt")
    try:
        if isinstance(prompt, str) and not raw:
            prompt = llm.encode([{"role": "user", "content": prompt}])
        elif prompt is None:
            prompt = llm.encode(record["messages"])
        return llm._inputs.ids("it", prompt)
    except (OutOfPages, TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from None


def _answer_all(
    llm: LLM,
    params: SamplingParams,
    records: Iterable[tuple[str, Record]],
    encode: Callable[[str, Record], list[int]],
    file: TextIO,
    progress: tqdm,
) -> None:
    """Writes results in the input's order. If it is interrupted, those that were waiting follow."""
    unwritten: dict[int, Record] = {}
    finished: dict[int, RequestOutput] = {}

    def prompts() -> Iterator[list[int]]:
        for index, (where, record) in enumerate(records):
            unwritten[index] = record
            yield encode(where, record)

    def write(index: int) -> None:
        record = unwritten.pop(index)
        for sample, output in enumerate(finished.pop(index).outputs, start=params.first_sample):
            reply = {name: getattr(output, name) for name in ("text", "token_ids", "finish_reason")}
            line = {"index": index, "sample": sample, **record, **reply}
            print(json.dumps(line, ensure_ascii=False), file=file, flush=True)

    def deliver(index: int, result: RequestOutput) -> None:
        finished[index] = result
        progress.update()
        while (first := next(iter(unwritten), -1)) in finished:
            write(first)

    try:
        llm._generate_each(prompts(), params, deliver)
    finally:
        with deferred_interrupt():
            for index in sorted(finished):
                write(index)
