"""The synthetic tasks of Hsieh et al., "RULER: What's the Real Context Size of Your Long-Context
Language Models?" (NVIDIA, https://arxiv.org/abs/2404.06654).

The kinds of haystack, the counts and the budgets of new tokens are RULER's. The wording is ours.
"""

import dataclasses
import itertools
import math
import random
import uuid
from typing import Literal

from jaxpaged.sweeps.tasks.task import Example, Task
from jaxpaged.sweeps.tasks.words import (
    NOISE,
    compound,
    distinct,
    letters,
    prose,
    scattered,
    word_list,
)

_DRAW = {
    "word": compound,
    "number": lambda rng: str(rng.randrange(10**6, 10**7)),
    "UUID": lambda rng: str(uuid.UUID(int=rng.getrandbits(128), version=4)),
}


@dataclasses.dataclass(frozen=True)
class Needles(Task):
    """Needles in a haystack: sentences that give a key its value, of which some are asked for."""

    haystack: Literal["noise", "prose", "needles"]
    key: str = "word"
    value: str = "number"
    keys: int = 1
    values_per_key: int = 1
    asked_keys: int = 1

    max_new_tokens = 128

    def write(self, rng: random.Random, size: int, length: int) -> Example:
        keys = distinct(self.keys, lambda: _DRAW[self.key](rng))
        values = {x: distinct(self.values_per_key, lambda: _DRAW[self.value](rng)) for x in keys}
        needles = [self._needle(key, value) for key in keys for value in values[key]]
        rng.shuffle(needles)
        asked = rng.sample(keys, self.asked_keys)
        answer = [value for key in asked for value in values[key]]

        filler = self._filler(random.Random(rng.random()), size, keys)
        text = (" " if self.haystack == "prose" else "\n").join(scattered(rng, needles, filler))
        *others, last = asked
        named = f"{', '.join(others)} and {last}" if others else last
        noun, verb = (f"{self.value}s", "are") if len(answer) > 1 else (self.value, "is")
        return Example(
            f"The text below hides secret {self.value}s. Remember them, as a question follows.\n"
            f"{text}\n",
            f"What {verb} the secret {noun} that the text gives for {named}?",
            f"The secret {noun} that the text gives for {named} {verb}",
            answer,
        )

    def _needle(self, key: str, value: str) -> str:
        return f"A secret {self.value} for {key} is: {value}."

    def _filler(self, rng: random.Random, size: int, keys: list[str]) -> list[str]:
        if self.haystack == "noise":
            return [NOISE] * size
        if self.haystack == "prose":
            start = rng.randrange(len(prose()))
            return list(itertools.islice(itertools.cycle(prose()), start, start + size))
        pairs = [(_DRAW[self.key](rng), _DRAW[self.value](rng)) for _ in range(size)]
        return [self._needle(key, value) for key, value in pairs if key not in keys]


class VariableTracking(Task):
    """A number is passed along a chain of variables, which must all be named."""

    max_new_tokens = 30
    _HOPS = 4

    def write(self, rng: random.Random, size: int, length: int) -> Example:
        solved_value, value = rng.sample(range(10_000, 100_000), 2)
        solved = self._chain(rng, solved_value, name_length=3, size=self._HOPS)
        return _after(solved, " ".join(solved.answer), self._chain(rng, value, 5, size))

    def _chain(self, rng: random.Random, value: int, name_length: int, size: int) -> Example:
        names = distinct(self._HOPS + 1, lambda: letters(rng, name_length).upper())
        lines = [f"VAR {names[0]} = {value}"]
        lines += [f"VAR {name} = VAR {before}" for before, name in itertools.pairwise(names)]
        text = "\n".join(scattered(rng, lines, [NOISE] * size))
        return Example(
            f"Follow the assignments to variables in the text below.\n\n{text}\n",
            f"Question: Which variables end up with the value {value}?",
            f"Answer: The {len(names)} variables that end up with the value {value} are:",
            names,
        )


class CommonWords(Task):
    """Ten words recur in a list far more often than the others."""

    max_new_tokens = 120
    _COMMON = 10

    def write(self, rng: random.Random, size: int, length: int) -> Example:
        # As in RULER, a short row has fewer repeats, since thirty would not fit.
        is_short = length < 4096
        shown = 20 if is_short else 40
        words = self._words(random.Random(rng.random()), shown + self._COMMON + size)
        solved = self._list(rng, words[:shown], *((3, 1) if is_short else (10, 3)))
        asked = self._list(rng, words[shown:], *((6, 1) if is_short else (30, 3)))
        return _after(solved, _numbered(solved.answer), asked)

    def _words(self, rng: random.Random, count: int) -> list[str]:
        plain = list(word_list("noun", "adjective", "verb"))
        rng.shuffle(plain)
        return plain[:count] + distinct(count - len(plain), lambda: compound(rng))

    def _list(self, rng: random.Random, words: list[str], often: int, seldom: int) -> Example:
        common = words[: self._COMMON]
        entries = common * often + words[self._COMMON :] * seldom
        rng.shuffle(entries)
        return Example(
            "Some words recur in the numbered list below. Note those that come most often.\n"
            f"{_numbered(entries)}\n",
            f"Question: Which {len(common)} words come most often in this list?",
            f"Answer: The {len(common)} words that come most often in this list are:",
            common,
        )


class FrequentWords(Task):
    """Made-up words follow Zipf's law. The commonest is noise, and the next three are asked for."""

    max_new_tokens = 50
    least_size = 80  # From here on, the last word that is asked for cannot tie with the next.
    _ZETA_OF_2 = math.pi**2 / 6

    def write(self, rng: random.Random, size: int, length: int) -> Example:
        by_rank = ["...", *distinct(max(length // 50 - 1, 4), lambda: letters(rng, 6))]
        words = [
            word
            for rank, word in enumerate(by_rank, start=1)
            for _ in range(int(size / rank**2 / self._ZETA_OF_2))
        ]
        rng.shuffle(words)
        return Example(
            f"Count how often each made-up word comes in the text below.\n{' '.join(words)}\n",
            "Question: Leaving out the dots, which three words come most often in this text? "
            "Give only the words.",
            "Answer: The three words that come most often in this text are:",
            by_rank[1:4],
        )


def _after(solved: Example, reply: str, asked: Example) -> Example:
    """Puts a solved example in front, which shows the model the form of an answer."""
    shown = f"{solved.context}{solved.question} {solved.answer_prefix} {reply}\n\n"
    return asked._replace(context=shown + asked.context)


def _numbered(words: list[str]) -> str:
    return " ".join(f"{number}. {word}" for number, word in enumerate(words, start=1))


RULER: dict[str, Task] = {
    "niah_single_1": Needles("noise"),
    "niah_single_2": Needles("prose"),
    "niah_single_3": Needles("prose", value="UUID"),
    "niah_multikey_1": Needles("prose", keys=4),
    "niah_multikey_2": Needles("needles"),
    "niah_multikey_3": Needles("needles", key="UUID", value="UUID"),
    "niah_multivalue": Needles("prose", values_per_key=4),
    "niah_multiquery": Needles("prose", keys=4, asked_keys=4),
    "vt": VariableTracking(),
    "cwe": CommonWords(),
    "fwe": FrequentWords(),
}
