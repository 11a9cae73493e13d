"""Goes on from an earlier output, whose whole lines are never changed or dropped."""

import collections
import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxpaged.cli.output_file import RESUME
from jaxpaged.cli.prompts import Request
from jaxpaged.cli.run_settings import RunSettings
from jaxpaged.records.writing import keep_lines, write_errors, written_lines
from jaxpaged.warning import warn

_LINE_START = b'{"index": '


class _Answer(NamedTuple):
    """What is kept of one line of the output. Answers sort in the input's order."""

    prompt: int
    sample: int
    line: int
    span: tuple[int, int]  # The line's bytes are [start, end).
    digest: bytes  # Of what was asked.
    reply_length: int
    settings: str  # As JSON text, which most lines share. It is empty if the line has none.


class EarlierOutput:
    """The answers that an output file has already. With no path, there are none."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._end, self._without_settings = path, 0, 0
        self._answers: dict[int, list[_Answer]] = collections.defaultdict(list)
        for answer in _read(path) if path else ():
            self._answers[answer.prompt].append(answer)
            self._end = answer.span[1]
            self._without_settings += not answer.settings

    def missing_samples(self, request: Request) -> set[int]:
        return set(request.samples) - {x.sample for x in self._answers.get(request.index, ())}

    def check_prompt(self, request: Request) -> None:
        """Raises unless the answers at a request's index are distinct samples of that request."""
        answers, seen = self._answers.get(request.index, ()), set()
        digest = answers and _digest(request.record.asked)
        for answer in answers:
            if answer.digest != digest:
                raise self._refusal(answer, f"answers another prompt than {request.record.where}")
            if answer.sample not in request.samples:
                raise self._refusal(answer, f"has sample {answer.sample}, which is not asked for")
            if answer.sample in seen:
                raise self._refusal(answer, f"has sample {answer.sample} of its prompt again")
            seen.add(answer.sample)

    def check_count(self, prompts: int) -> None:
        for index, answers in self._answers.items():
            if not 0 <= index < prompts:
                raise self._refusal(answers[0], f"has index {index}, for {prompts:,} prompts")

    def check_settings(self, request: Request, prompt_length: int, settings: RunSettings) -> None:
        """Raises if a request was answered under other settings than this run's."""
        for answer in [x for x in self._answers.get(request.index, ()) if x.settings]:
            earlier = json.loads(answer.settings)
            if found := settings.differences(earlier, prompt_length + answer.reply_length):
                raise self._refusal(answer, f"is from another run, as {'; '.join(found)}")

    def prepare_to_append(self) -> None:
        """Drops a last line that was cut short, or ends one that lacks only its new line."""
        if self._path is None:
            return
        if count := self._without_settings:
            warn(f"{self._path} has {count:,} answers with no settings to compare: all are kept")
        with write_errors(self._path, RESUME), self._path.open("r+b") as file:
            file.truncate(self._end)
            file.seek(max(self._end - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")

    def restore_order(self) -> None:
        """Replaces the output by a sorted copy, if its lines are out of order."""
        starts = [answer.span[0] for answer in sorted(_read(self._path))] if self._path else []
        if self._path and starts != sorted(starts):
            keep_lines(self._path, starts, RESUME)

    def _refusal(self, answer: _Answer, cause: str) -> ValueError:
        remedy = "resume with the same input and flags, or choose another --output"
        return ValueError(f"{self._path}, line {answer.line} {cause}: {remedy}")


def _read(path: Path) -> Iterator[_Answer]:
    for number, span, line in written_lines(path, _LINE_START):
        if not _is_result(line):
            raise ValueError(
                f"{path}, line {number} is not a result of this command: "
                "delete that line, or choose another --output"
            )
        yield _Answer(
            prompt=line["index"],
            sample=line["sample"],
            line=number,
            span=span,
            digest=_digest(line),
            reply_length=len(line.get("token_ids", ())),
            settings=sys.intern(json.dumps(line["settings"])) if "settings" in line else "",
        )


def _is_result(line: Any) -> bool:
    match line:
        case {"index": int(), "sample": int(), "finish_reason": _}:
            ids, settings = line.get("token_ids", []), line.get("settings", {})
            return isinstance(ids, list) and isinstance(settings, dict)
    return False


def _digest(fields: dict[str, Any]) -> bytes:
    asked = [fields.get(name) for name in ("prompt", "messages", "tools", "body")]
    return hashlib.blake2b(json.dumps(asked, sort_keys=True).encode(), digest_size=16).digest()
