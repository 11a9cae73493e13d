"""Gathers the rows that have one context, on disk, so that memory does not grow with them."""

import collections
import contextlib
import hashlib
import pickle
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from jaxpaged.activity import doing
from jaxpaged.progress import Progress
from jaxpaged.sweeps.model_facts import ModelFacts
from jaxpaged.sweeps.questions import Prompt, Question, encode
from jaxpaged.sweeps.rows import Row
from jaxpaged.warning import warn

RowKey = tuple[str, int]  # A row's task and its number.


class Contexts:
    """Reads, checks and tokenises every row, once. It then gives each context with its questions.

    Attributes:
        digests: Each row's, in the order that they came in.
        too_long: Why the model cannot hold a row, for each that it cannot.
        lengths: The shortest and the longest of the other rows' contexts.
    """

    def __init__(self, rows: Iterable[Row], facts: ModelFacts) -> None:
        self.digests: dict[RowKey, str] = {}
        self.too_long: dict[RowKey, str] = {}
        self.lengths: set[int] = set()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (see `close`)
        self._offsets: dict[bytes, list[int]] = collections.defaultdict(list)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            with Progress(facts.config.progress).showing(), doing("reading", unit="row") as task:
                for row in rows:
                    self._add(row, facts)
                    task.advance(1)
            self._check_some_fit()
            on_error.pop_all()

    def __iter__(self) -> Iterator[tuple[list[int], list[Question]]]:
        for offsets in self._offsets.values():
            yield self._read(offsets[0]).context_ids, [self._read(x).question for x in offsets]

    def close(self) -> None:
        self._file.close()

    def _add(self, row: Row, facts: ModelFacts) -> None:
        try:
            prompt = encode(facts.tokenizer, row)
        except ValueError as error:
            raise ValueError(f"{row.where}: {error}") from None
        self.digests[key := (row.task, row.number)] = prompt.question.digest
        if prompt.length > facts.max_len:
            self.too_long[key] = (
                f"{row.where} has {prompt.length:,} tokens with its reply, but {facts.length_limit}"
            )
        else:
            self.lengths.add(len(prompt.context_ids))
            self.lengths = {min(self.lengths), max(self.lengths)}
        context = hashlib.sha256(np.array(prompt.context_ids).tobytes()).digest()
        self._offsets[context].append(self._file.tell())
        pickle.dump(prompt, self._file)

    def _check_some_fit(self) -> None:
        if not self.digests:
            raise ValueError("there are no rows: give at least one")
        if self.too_long:
            first, count = next(iter(self.too_long.values())), len(self.too_long)
            if not self.lengths:
                raise ValueError(f"no row fits the model: {first}")
            warn(f"{first}. Rows that are too long are recorded as failed, and there are {count:,}")

    def _read(self, offset: int) -> Prompt:
        self._file.seek(offset)
        return pickle.load(self._file)
