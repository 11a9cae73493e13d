"""Generates the rows of a task, at a length in one tokenizer's tokens."""

import random
from collections.abc import Callable, Iterator
from typing import Any

from jaxpaged import validate
from jaxpaged.sweeps.questions import encode
from jaxpaged.sweeps.rows import LOSS, Row
from jaxpaged.sweeps.tasks.continuation import Continuation
from jaxpaged.sweeps.tasks.ruler import RULER
from jaxpaged.sweeps.tasks.task import Task
from jaxpaged.text.tokenizer import Tokenizer

TASKS: dict[str, Task] = RULER | {LOSS: Continuation()}
DEFAULT_LENGTH, DEFAULT_COUNT = 4096, 50
MAX_LENGTH = 2**21

_SLACK = 0.002  # A row may fall short of its length by this share, or by one unit of filler.


class TaskRows:
    """The generated rows of some tasks. Iterating gives each as a dict, and none is stored.

    Args:
        tokenizer: The model's, as ``llm.tokenizer``.
        task: ``"ruler"`` for RULER's 11 synthetic tasks, one of those by name, or ``"loss"``.
            Several names have commas between them.
        length: The most tokens in a row, with its chat template and its longest reply.
        count: The rows of each task.
        seed: A row depends on this, its task, its number, the length and the tokenizer.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        task: str,
        *,
        length: int = DEFAULT_LENGTH,
        count: int = DEFAULT_COUNT,
        seed: int = 0,
    ) -> None:
        self._tokenizer = validate.instance("tokenizer", tokenizer, Tokenizer, "llm.tokenizer")
        self._names = known_tasks(task)
        self.length = validate.integer("length", length, most=MAX_LENGTH)
        self._count = validate.integer("the number of rows", count)
        self.seed = validate.integer("seed", seed, least=0, most=2**64 - 1)
        for name in self._names:  # So that a length which a task cannot hold is refused now.
            self._row(name, 0)

    def __len__(self) -> int:
        return self._count * len(self._names)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (row.fields() for row in generated(self))

    def __repr__(self) -> str:
        return f"TaskRows({self._count:,} each of {', '.join(self._names)}, length={self.length})"

    def _row(self, name: str, index: int) -> Row:
        task = TASKS[name]

        def of_size(size: int) -> Row:
            example = task.write(random.Random(f"{self.seed} {name} {index}"), size, self.length)
            where = f"row {index} of {name}"
            return Row(where, index, *example, task=name, max_new_tokens=task.max_new_tokens)

        def tokens(size: int) -> int:
            return encode(self._tokenizer, of_size(size)).length

        if (least := tokens(task.least_size)) > self.length:
            raise ValueError(
                f"the task {name} does not fit a length of {self.length:,}: its row {index} needs "
                f"{least:,} tokens with the reply, so raise the length"
            )
        return of_size(_largest_size(tokens, task.least_size, self.length))


def generated(rows: TaskRows) -> Iterator[Row]:
    """Yields each task's first row, then each one's second, so that a part of a run covers all."""
    return (rows._row(name, index) for index in range(rows._count) for name in rows._names)


def task_names(text: str) -> list[str]:
    """Returns the tasks that a list with commas names, each once."""
    given = [x.strip().lower() for x in validate.text("task", text).split(",")]
    return list(dict.fromkeys(x for name in given for x in (RULER if name == "ruler" else [name])))


def known_tasks(text: str) -> list[str]:
    """Returns ``task_names``, or raises if one of them cannot be generated."""
    if unknown := [name for name in task_names(text) if name not in TASKS]:
        raise ValueError(
            f"no generated task is named {unknown[0]!r:.80}: use ruler, or one of "
            f"{', '.join(TASKS)}. RULER's qa_1 and qa_2 need the published rows, as --data"
        )
    return task_names(text)


def _largest_size(tokens: Callable[[int], int], least: int, length: int) -> int:
    """Returns about the largest size that fits. Tokens grow almost in proportion to the size."""
    base = tokens(least)
    fits, used, too_large = least, base, length + least
    size = least + max(length // 100, 4)
    while fits < size < too_large and length - used > _SLACK * length:
        if (count := tokens(size)) <= length:
            fits, used = size, count
        else:
            too_large = size
        per_unit = max(count - base, 1) / (size - least)
        size = fits + int((length - used) / per_unit)
        if size >= too_large:
            size = (fits + too_large) // 2
    return fits
