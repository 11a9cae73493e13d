"""Goes on from an earlier output. Its whole lines are never changed or dropped."""

import collections
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxpaged.cli.jobs import Job
from jaxpaged.cli.output import naming
from jaxpaged.cli.run_settings import Run
from jaxpaged.warning import warn

_ASKED = ("prompt", "messages", "tools", "body")
_LINE_START = b'{"index": '
_REMEDY = "resume with the same input and flags, or choose another --output"


class _Answer(NamedTuple):
    prompt: int
    sample: int
    line: int
    offset: int
    end: int
    digest: bytes  # Of what was asked.
    tokens: int  # Of the reply.
    settings: str | None  # As JSON, which most lines share.


class Earlier:
    """What an output answers already. With no path, nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._end = path, 0
        self._answers: dict[int, list[_Answer]] = collections.defaultdict(list)
        for answer in _read(path) if path else ():
            self._answers[answer.prompt].append(answer)
            self._end = answer.end

    def samples(self, job: Job) -> set[int]:
        return {answer.sample for answer in self._answers.get(job.index, ())}

    def leaves(self, job: Job) -> bool:
        return len(self._answers.get(job.index, ())) < len(job.samples)

    def check(self, job: Job) -> None:
        if not (answers := self._answers.get(job.index)):
            return
        digest, seen = _digest(job.record.asked), set()
        for answer in answers:
            if answer.digest != digest:
                raise self._refusal(answer, f"answers another prompt than {job.record.where}")
            if answer.sample not in job.samples:
                raise self._refusal(answer, f"has sample {answer.sample}, which is not asked for")
            if answer.sample in seen:
                raise self._refusal(answer, f"has sample {answer.sample} of its prompt again")
            seen.add(answer.sample)

    def check_count(self, prompts: int) -> None:
        for index, answers in self._answers.items():
            if not 0 <= index < prompts:
                raise self._refusal(answers[0], f"has index {index}, for {prompts:,} prompts")

    def check_settings(
        self, run: Run, jobs: Iterable[Job], prompt_length: Callable[[Job], int]
    ) -> None:
        """Refuses an answer that was given under other settings than this run's."""
        unchecked = 0
        for job in jobs:
            answers = self._answers.get(job.index, ())
            recorded = [(x, json.loads(x.settings)) for x in answers if x.settings]
            unchecked += len(answers) - len(recorded)
            length = prompt_length(job) if recorded else 0
            for answer, settings in recorded:
                if found := run.differences(settings, length + answer.tokens):
                    raise self._refusal(answer, f"is from another run, as {'; '.join(found)}")
        if unchecked:
            warn(
                f"{self._path} has {unchecked:,} answers with no settings to compare: all are kept"
            )

    def end_last_line(self) -> None:
        """Drops a line that was cut short, and ends one that lacks only its end."""
        if self._path is None:
            return
        with naming(self._path), self._path.open("r+b") as file:
            file.truncate(self._end)
            file.seek(max(self._end - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")

    def restore_order(self) -> None:
        """Replaces the output by a sorted copy, in one step, if its lines are out of order."""
        if self._path is None:
            return
        offsets = [answer.offset for answer in sorted(_read(self._path))]
        if offsets == sorted(offsets):
            return
        path = self._path.resolve()
        with naming(path), tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
            copy = Path(folder, path.name)
            with path.open("rb") as source, copy.open("wb") as file:
                for offset in offsets:
                    source.seek(offset)
                    file.write(source.readline())
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, copy)
            copy.replace(path)

    def _refusal(self, answer: _Answer, cause: str) -> ValueError:
        return ValueError(f"{self._path}, line {answer.line} {cause}: {_REMEDY}")


def _read(path: Path) -> Iterator[_Answer]:
    end = 0
    with path.open("rb") as file:
        for number, text in enumerate(file, start=1):
            offset, end = end, end + len(text)
            if line := _parse(text):
                settings = sys.intern(json.dumps(line["settings"])) if "settings" in line else None
                reply = _digest(line), len(line.get("token_ids", ())), settings
                yield _Answer(line["index"], line["sample"], number, offset, end, *reply)
            elif text.strip() and not _is_cut_short(text):
                raise ValueError(
                    f"{path}, line {number} is not a result of this command: "
                    "delete that line, or choose another --output"
                )


def _parse(text: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(line, dict) or "finish_reason" not in line:
        return None
    kinds = {"index": int, "sample": int, "token_ids": list, "settings": dict}
    given: dict[str, Any] = {"token_ids": [], "settings": {}} | line
    return line if all(isinstance(given.get(name), x) for name, x in kinds.items()) else None


def _is_cut_short(text: bytes) -> bool:
    if text.endswith(b"\n") or not _LINE_START.startswith(text[: len(_LINE_START)]):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return True
    return False  # It is whole, and somebody else's.


def _digest(fields: dict[str, Any]) -> bytes:
    asked = json.dumps([fields.get(name) for name in _ASKED], sort_keys=True)
    return hashlib.blake2b(asked.encode(), digest_size=16).digest()
