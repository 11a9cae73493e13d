"""The words and the prose that tasks are made of. Nothing is downloaded."""

import functools
import random
import re
import string
from collections.abc import Callable
from pydoc_data.topics import topics

NOISE = "The road is long. The river is wide. The hill is steep. We walk on, and then we rest."

_CODE = re.compile(r"::=|>>>|[=*+-]{4}")  # Grammar, sessions and the rules under headings.


@functools.cache
def word_list(*kinds: str) -> list[str]:
    """Returns the plain English words of these kinds: ``noun``, ``adjective`` and ``verb``."""
    import wonderwords  # It reads its lists as it is imported, which no other command needs.

    words = wonderwords.RandomWord().filter(include_categories=list(kinds), regex="[a-z]+")
    return sorted(set(wonderwords.filter_profanity(words)))


def compound(rng: random.Random) -> str:
    """Returns an adjective and a noun, with a hyphen between. There are six million."""
    return f"{rng.choice(word_list('adjective'))}-{rng.choice(word_list('noun'))}"


def letters(rng: random.Random, count: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=count))


def distinct(count: int, draw: Callable[[], str]) -> list[str]:
    """Draws until it has that many different results. A larger count starts with the same ones."""
    found: dict[str, None] = {}
    while len(found) < count:
        found[draw()] = None
    return list(found)


@functools.cache
def prose() -> list[str]:
    """Returns the sentences of the language manual that comes with Python, each once."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    paragraphs = dict.fromkeys(
        " ".join(x.split()) for x in blocks if x.endswith(".") and not _CODE.search(x)
    )
    return [sentence for x in paragraphs for sentence in re.split(r"(?<=\.) (?=[A-Z])", x)]


def scattered(rng: random.Random, facts: list[str], filler: list[str]) -> list[str]:
    """Returns the filler with the facts among it, in their order, at even odds for any depth."""
    mixed, depths = list(filler), sorted(rng.random() for _ in facts)
    for depth, fact in reversed(list(zip(depths, facts, strict=True))):
        mixed.insert(round(depth * len(filler)), fact)
    return mixed
