"""Documents with a question and its answer, after the tasks of RULER (Hsieh et al., 2024).

A question is a sentence to complete, so that a small model with no chat template can answer it.
"""

import functools
import itertools
import random
from typing import NamedTuple

from experiments.ablations.subject import Subject

LOSS = "loss"
LOSS_QUESTION, LOSS_ANSWER = 16, 48  # Tokens of the text's own continuation.
NAMES = ("apple", "river", "tiger", "candle", "garden", "window")
NAMES += ("silver", "forest", "pencil", "castle", "ocean", "violin")


class Example(NamedTuple):
    document: list[int]
    question: list[int]
    answer: list[int]
    given: frozenset[int] = frozenset()  # Places in the answer that ask the next question.


class Puzzle(NamedTuple):
    facts: list[str]  # To hide in the text, in this order.
    hops: list[tuple[str, str]]  # Each question, and its answer.


def needles(rng: random.Random, count: int) -> Puzzle:
    """Each name has a number, and one is asked for."""
    cues = [f"The secret number of the {name} is" for name in rng.sample(NAMES, count)]
    numbers = [f" {number}" for number in rng.sample(range(10_000, 100_000), count)]
    facts = [f"{cue}{number}." for cue, number in zip(cues, numbers, strict=True)]
    asked = rng.randrange(count)
    return Puzzle(facts, [(cues[asked], numbers[asked])])


def variables(rng: random.Random) -> Puzzle:
    """A number passes along a chain of variables. Each answer is the next variable to ask for."""
    chain = [str(rng.randrange(10_000, 100_000)), *rng.sample(NAMES, 3)]
    hops = [(f"VAR {name} =", f" {value}") for value, name in itertools.pairwise(chain)]
    return Puzzle([question + answer for question, answer in hops], hops[::-1])


PUZZLES = {
    "needle": functools.partial(needles, count=1),
    "keys": functools.partial(needles, count=4),
    "variables": variables,
}
TASKS = [LOSS, *PUZZLES]


def example(subject: Subject, task: str, index: int, length: int) -> Example:
    """Its document has exactly `length` tokens."""
    if task not in TASKS:
        raise ValueError(f"task is {task!r}: use one of {TASKS}")
    rng, opening = random.Random(f"{subject.seed} {task} {index}"), subject.encode("", True)
    if task == LOSS:
        asked = length + LOSS_QUESTION
        text = opening + subject.passage(asked + LOSS_ANSWER - len(opening), rng)
        return Example(text[:length], text[length:asked], text[asked:])

    puzzle = PUZZLES[task](rng)
    facts = [subject.encode(f"\n{fact}\n") for fact in puzzle.facts]
    if (room := length - len(opening) - sum(map(len, facts))) < 0:
        raise ValueError(f"length is {length:,}, but the facts take {length - room:,} tokens")
    text, depths = subject.passage(room, rng), sorted(rng.randint(0, room) for _ in facts)
    for depth, fact in reversed(list(zip(depths, facts, strict=True))):
        text[depth:depth] = fact
    asked, dialogue, given = len(subject.encode(f"\n{puzzle.hops[0][0]}")), [], set[int]()
    for question, answer in puzzle.hops:
        start = len(dialogue) - asked
        given |= set(range(max(start, 0), start + len(subject.encode(f"\n{question}"))))
        dialogue += subject.encode(f"\n{question}{answer}")
    return Example(opening + text, dialogue[:asked], dialogue[asked:], frozenset(given))
