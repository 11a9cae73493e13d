"""A sweep's folder: its lines, and the settings that a later run must match to add to them."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxpaged.records import writing
from jaxpaged.sweeps.answering import Line
from jaxpaged.sweeps.plan import LineKey, Plan, key_of
from jaxpaged.sweeps.results import REPORTS

LINES, SETTINGS = "results.jsonl", "settings.json"

_FORMAT = 1
_LINE_START = b'{"task": '
_AGAIN = "Its lines are kept: run the same sweep again to go on"


class Folder:
    """Adds to the results in a folder. It changes nothing there until ``begin`` has passed."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self._path, self._lines, self._plan = path, path / LINES, plan
        self._variants = {(x.name, x.keep): x for x in plan.variants}
        self.done: set[LineKey] = set()
        self._earlier: dict[str, Any] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Locks it, and raises if it has results that this plan would not give."""
        with writing.write_errors(self._path, writing.ELSEWHERE):
            self._path.mkdir(parents=True, exist_ok=True)
        with writing.locked(self._lines, must_be_empty=False, remedy=""):
            self._read_earlier()
            yield

    @contextlib.contextmanager
    def begin(self, model_settings: dict[str, Any]) -> Iterator[Callable[[list[Line]], None]]:
        """Checks the model too, and yields a function that adds lines. Failed ones are dropped."""
        self._check_same(self._earlier.get("model"), model_settings)
        plan, earlier = self._plan, self._earlier.get("methods", {})
        methods = {label: earlier.get(label, x) for label, x in plan.versions.items()}
        record = {"format": _FORMAT, "model": model_settings, "rows": plan.settings}
        with writing.replacing(self._path / SETTINGS, _AGAIN) as file:
            file.write(f"{json.dumps(record | {'methods': methods}, indent=2)}\n".encode())
        self._lines.touch()
        succeeded = [start for start, _, line in _read(self._lines) if "error" not in line]
        writing.keep_lines(self._lines, succeeded, _AGAIN)
        for name in REPORTS:  # They would not show the lines that are about to be added.
            (self._path / name).unlink(missing_ok=True)
        with writing.line_writer(self._lines, True, _AGAIN) as write:
            yield write
        self._sort()

    def __iter__(self) -> Iterator[Line]:
        return (line for _, _, line in _read(self._lines))

    def _read_earlier(self) -> None:
        if not (self._path / SETTINGS).exists():
            if found := [x for x in (LINES, *REPORTS) if (self._path / x).exists()]:
                raise self._refusal(f"has a {found[0]} but no {SETTINGS}, so it is not a sweep's")
            return
        earlier = self._read_settings()
        if not any(self._successes()):  # Other settings would then be mixed with nothing.
            return
        self._check_same(earlier["rows"], self._plan.settings)
        for number, line in self._successes():
            self._check_line(f"line {number} of {LINES}", key_of(line), line["row_digest"])
            self.done.add(key_of(line))
        answered = {key[2:] for key in self.done}
        used = [variant for key, variant in self._variants.items() if key in answered]
        versions = {x.label: earlier["methods"].get(x.label, {}) for x in used}
        for variant in used:
            then, now = versions[variant.label], self._plan.versions[variant.label]
            if then and then.keys() != now.keys():
                now = variant.versions(self._plan.facts, map(int, then))
            if not then or then != now:
                raise self._refusal(
                    f"has results of another version of {variant.label}, or of another model"
                )
        self._earlier = earlier | {"methods": versions}

    def _successes(self) -> Iterator[tuple[int, Line]]:
        lines = _read(self._lines) if self._lines.exists() else ()
        return ((number, line) for _, number, line in lines if "error" not in line)

    def _read_settings(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            match json.loads((self._path / SETTINGS).read_bytes()):
                case {"format": 1, "model": {}, "rows": {}, "methods": {}} as settings:
                    return settings
        raise self._refusal(f"has a {SETTINGS} that this release of the sweep did not write")

    def _check_line(self, where: str, key: LineKey, row_digest: str) -> None:
        task, row, method, keep = key
        asked = self._plan.contexts.digests.get((task, row))
        if asked is None or (method, keep) not in self._variants:
            what = f"row {row} of {task}" if asked is None else f"{method} at keep {keep}"
            cause = f"has {what}, in {where}, which this run does not ask for"
            raise self._refusal(cause, "ask for that too, or choose")
        if asked != row_digest:
            raise self._refusal(f"has an answer to another row {row} of {task}, in {where}")
        if key in self.done:
            raise self._refusal(f"has one result twice, the second time in {where}")

    def _check_same(self, then: dict[str, Any] | None, now: dict[str, Any]) -> None:
        if then is None:
            return
        differences = [
            f"{name} was {json.dumps(then.get(name))} and is {json.dumps(now.get(name))}"
            for name in then | now
            if then.get(name) != now.get(name)
        ]
        if differences:
            raise self._refusal(f"was made under other settings, as {'; '.join(differences)}")

    def _sort(self) -> None:
        """Puts the lines in one order, whichever worker or run gave them."""
        placed = sorted((self._plan.place(line), start) for start, _, line in _read(self._lines))
        writing.keep_lines(self._lines, [start for _, start in placed], _AGAIN)

    def _refusal(self, cause: str, remedy: str = "choose") -> ValueError:
        return ValueError(f"the folder {self._path} {cause}: {remedy} another output folder")


def _read(path: Path) -> Iterator[tuple[int, int, Line]]:
    """Yields each line, after its first byte and its number."""
    for number, (start, _), line in writing.written_lines(path, _LINE_START):
        match line:
            case {
                "task": str(),
                "row": int(),
                "method": str(),
                "keep": int() | float() | None,
                "score": int() | float() | None,
                "nbytes": int() | None,
                "row_digest": str(),
            } if isinstance(line.get("kl", 0), int | float):
                yield start, number, line
            case _:
                raise ValueError(f"{path}, line {number} is not a sweep's result: delete that line")
