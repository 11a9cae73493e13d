"""The ``loss`` task: a passage of prose, and the words that follow it."""

import functools
import random

from jaxpaged.sweeps.tasks.task import Example, Task
from jaxpaged.sweeps.tasks.words import prose

_LEADING_WORDS, _SCORED_WORDS = 4, 48


class Continuation(Task):
    """The question is the passage's next few words, and the answer is those after them."""

    max_new_tokens = 0

    def write(self, rng: random.Random, size: int, length: int) -> Example:
        words, count = _words(), size + _LEADING_WORDS + _SCORED_WORDS
        if count > len(words):  # Text that came round again would be copied, and not predicted.
            raise ValueError(
                f"the task loss cannot fill {length:,} tokens, as its text has {len(words):,} "
                "words: lower the length, or give rows of your own"
            )
        start = round(rng.random() * (len(words) - count))
        passage = words[start : start + count]
        question, answer = passage[size:-_SCORED_WORDS], passage[-_SCORED_WORDS:]
        return Example(
            " ".join(passage[:size]), f" {' '.join(question)}", "", [f" {' '.join(answer)}"]
        )


@functools.cache
def _words() -> list[str]:
    return " ".join(prose()).split()
