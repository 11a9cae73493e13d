"""All that a sweep is asked to do, checked, and dealt into jobs. It needs no weights."""

import collections
import contextlib
from collections.abc import Container, Iterable, Iterator
from typing import Any

from jaxpaged import validate
from jaxpaged.sweeps.answering import Job, Line, Trial, line_of
from jaxpaged.sweeps.contexts import Contexts
from jaxpaged.sweeps.model_facts import ModelFacts
from jaxpaged.sweeps.sources import Rows, read_rows, selected
from jaxpaged.sweeps.tasks import TaskRows
from jaxpaged.sweeps.variants import Keep, Variant

LineKey = tuple[str, int, str, Keep | None]  # A task, a row, a method and a keep.


def key_of(line: Line) -> LineKey:
    return line["task"], line["row"], line["method"], line["keep"]


class Plan(contextlib.AbstractContextManager["Plan"]):
    """Reads the rows and traces the variants, and raises if the model can take no sweep of them.

    ``tasks`` and ``count`` choose among stored rows, as ``--task`` and ``--rows`` do.
    """

    def __init__(
        self,
        facts: ModelFacts,
        variants: list[Variant],
        rows: Rows,
        see_question: bool,
        tasks: str | None = None,
        count: int | None = None,
    ) -> None:
        self.facts, self.variants = facts, variants
        self.see_question = validate.flag("see_question", see_question)
        self.settings: dict[str, Any] = {"see_question": see_question}
        if isinstance(rows, TaskRows):
            facts.check_length(rows.length)
            self.settings |= {"length": rows.length, "seed": rows.seed}
        self.contexts = Contexts(selected(read_rows(rows), tasks, count), facts)
        self._row_places = {key: place for place, key in enumerate(self.contexts.digests)}
        self._variant_places = {(x.name, x.keep): place for place, x in enumerate(variants)}
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            self.versions = {x.label: x.versions(facts, self.contexts.lengths) for x in variants}
            on_error.pop_all()

    def __exit__(self, *_: object) -> None:
        self.contexts.close()

    def __len__(self) -> int:
        return len(self.contexts.digests) * len(self.variants)

    def jobs(self, done: Container[LineKey]) -> Iterator[Job]:
        """Yields a job for each context, and then again for each other engine that is needed.

        So a worker holds only one such engine at a time, and makes each once.
        """
        by_engine = collections.defaultdict(list)
        for index, variant in enumerate(self.variants):
            by_engine[variant.engine].append(index)
        for indices in by_engine.values():
            for context_ids, questions in self.contexts:
                fitting = [x for x in questions if (x.task, x.row) not in self.contexts.too_long]
                trials = [Trial(question, index) for question in fitting for index in indices]
                if left := [x for x in trials if key_of(self._line(x)) not in done]:
                    yield Job(context_ids, left)

    def place(self, line: Line) -> tuple[int, int]:
        """Returns what sorts lines by their rows, as those came in, and then by variant."""
        row, variant = (line["task"], line["row"]), (line["method"], line["keep"])
        return self._row_places[row], self._variant_places[variant]

    def failed(self, trials: Iterable[Trial], cause: str) -> list[Line]:
        return [self._line(trial, error=cause) for trial in trials]

    def lines_too_long(self, done: Container[LineKey]) -> Iterator[list[Line]]:
        """Yields the lines of each row that the model cannot hold."""
        for _, questions in self.contexts if self.contexts.too_long else ():
            for question in questions:
                if cause := self.contexts.too_long.get((question.task, question.row)):
                    trials = (Trial(question, index) for index in range(len(self.variants)))
                    yield [x for x in self.failed(trials, cause) if key_of(x) not in done]

    def _line(self, trial: Trial, **outcome: Any) -> Line:
        return line_of(trial.question, self.variants[trial.variant], **outcome)
