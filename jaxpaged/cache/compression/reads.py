"""What a score reads that no page holds, and that steps must therefore record."""

import dataclasses
from typing import Any

import jax

from jaxpaged.traced import Traced

MAX_QUERIES = 64
CHUNK_SIZES = 1, 128  # The tokens that a score's `note` and `tally` are compiled for.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recorder:
    """A score's ``note`` and ``tally``, as programs. Two with one ``key`` record the same."""

    # By chunk size: from each global layer's `Chunk` to dicts by layer of notes and of tallies.
    programs: dict[int, Traced] = dataclasses.field(compare=False, repr=False)
    key: str = dataclasses.field(metadata={"static": True})
    has_notes: bool = dataclasses.field(metadata={"static": True})
    reads_hidden: bool = dataclasses.field(metadata={"static": True})
    width: int = dataclasses.field(metadata={"static": True})  # Of the `hidden` that they take.


@dataclasses.dataclass(frozen=True)
class Reads:
    """What to record of a sequence's tokens as they pass."""

    queries: int = 0  # How many of the last queries,
    hidden: bool = False  # and whether their inputs too.
    totals: bool = False  # Each token's total attention.
    recorders: frozenset[Recorder] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.queries) or self.from_start

    def __or__(self, other: "Reads") -> "Reads":
        return Reads(
            queries=max(self.queries, other.queries),
            hidden=self.hidden or other.hidden,
            totals=self.totals or other.totals,
            recorders=self.recorders | other.recorders,
        )

    @property
    def from_start(self) -> bool:
        """Whether it takes in every token of the sequence."""
        return self.totals or bool(self.recorders)

    @property
    def needs_hidden(self) -> bool:
        """Whether a step must give attention's inputs, and not only its queries."""
        return self.hidden or any(x.reads_hidden for x in self.recorders)

    def first_query(self, length: int) -> int:
        """Returns the earliest position whose query a score at ``length`` depends on."""
        return 0 if self.from_start else max(length - self.queries, 0)


class ReadLog:
    """Collects what a score reads while it is traced."""

    def __init__(self) -> None:
        self.queries = 0
        self.names: set[str] = set()

    def note(self, name: str, value: Any, remedy: str = "") -> Any:
        """Returns a value that is being read. Raises ``ValueError`` if there is none."""
        if value is None:
            raise ValueError(f"this score reads {name}, {remedy}")
        self.names.add(name)
        return value
