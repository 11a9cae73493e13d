"""Writes a JSON line for each sample."""

import codecs
import collections
import contextlib
import json
import sys
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

from jaxpaged import CompletionOutput, RequestOutput
from jaxpaged.cli.destination import check_not_read
from jaxpaged.cli.jobs import Job
from jaxpaged.cli.run_settings import Run

Line = dict[str, Any]
Write = Callable[[list[Line]], None]


def check_path(output: Path, *sources: Path | None) -> None:
    check_not_read(output, *sources)
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"--output {output} must name a file in a folder that exists")


def lines_of(
    job: Job, result: RequestOutput, skipped: Container[int], run: Run | None
) -> Iterator[Line]:
    record = job.record
    for sample, output in zip(job.samples, result.outputs, strict=True):
        line = {"index": job.index, "sample": sample, **record.asked}
        line |= {name: getattr(output, name) for name in ("text", "token_ids", "finish_reason")}
        if output.top_logprobs is not None:
            line |= {"logprobs": output.logprobs, "top_logprobs": output.top_logprobs}
        optional = {
            "prompt_logprobs": result.prompt_logprobs,
            "message": output.message if _says_more(job, output) else None,
            "reference": record.reference,
            "extra": record.extra,
            "settings": run and run.of_reply(len(result.prompt_token_ids) + len(output.token_ids)),
        }
        if sample not in skipped:
            yield line | {name: value for name, value in optional.items() if value}


def _says_more(job: Job, output: CompletionOutput) -> bool:
    """Whether the message can hold anything but the text."""
    return bool(job.chat.get("tools")) or "reasoning" in (output.message or {})


class InOrder:
    """Holds a prompt's lines until those of the prompts before it are written."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._expected: collections.deque[int] = collections.deque()
        self._held: dict[int, list[Line]] = {}

    def expect(self, job: Job) -> Job:
        self._expected.append(job.index)
        return job

    def add(self, job: Job, lines: list[Line]) -> None:
        self._held[job.index] = lines
        while self._expected and self._expected[0] in self._held:
            self._write(self._held.pop(self._expected.popleft()))

    def stop_waiting(self) -> None:
        for index in sorted(self._held):
            self._write(self._held.pop(index))


def to_stdout(lines: list[Line]) -> None:
    # In any other encoding, JSON's own escapes are the only ones that a reader would undo.
    escaped = codecs.lookup(sys.stdout.encoding or "utf-8").name != "utf-8"
    for line in lines:
        print(json.dumps(line, ensure_ascii=escaped), flush=True)


@contextlib.contextmanager
def to_file(path: Path, append: bool) -> Iterator[Write]:
    unwritten = bytearray()

    def write(lines: list[Line]) -> None:
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        # What a failed write left goes first, so that no line follows one that was cut short.
        unwritten.extend(text.encode(errors="backslashreplace"))
        with naming(path):
            while unwritten:
                del unwritten[: file.write(unwritten)]

    # With no buffer, a full disk leaves at worst a short last line, and closing writes nothing.
    with path.open("ab" if append else "wb", buffering=0) as file:
        yield write


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OSError(
            f"cannot write {path}: {error.strerror}. Its lines are kept: go on with --resume"
        ) from None
