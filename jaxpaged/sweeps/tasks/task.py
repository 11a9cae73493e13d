"""What a generated task is."""

import abc
import random
from typing import NamedTuple


class Example(NamedTuple):
    """The text of one row."""

    context: str
    question: str
    answer_prefix: str  # The reply starts with this.
    answer: list[str]


class Task(abc.ABC):
    """Writes examples of any size."""

    max_new_tokens: int
    least_size = 1

    @abc.abstractmethod
    def write(self, rng: random.Random, size: int, length: int) -> Example:
        """Returns an example with ``size`` units of filler, for a row of ``length`` tokens."""
