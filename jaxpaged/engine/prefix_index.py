"""Finds a cached sequence that starts as a prompt does, in time that follows the prompt alone."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

Entry = TypeVar("Entry", bound=Hashable)
Tokens = tuple[int, ...]


@dataclasses.dataclass(eq=False, slots=True)
class _Node:
    """A prefix of whole pages."""

    users: int = 0
    children: dict[Hashable, "_Node"] = dataclasses.field(default_factory=dict)
    # The entries that can be truncated to this prefix plus less than a page, by those last tokens.
    offers: dict[Tokens, dict] = dataclasses.field(default_factory=dict)


class Match(NamedTuple, Generic[Entry]):
    entry: Entry | None
    length: int  # What `entry` can give.
    seen: int  # The longest prefix of whole pages that any entry starts with, resident or not.


class PrefixIndex(Generic[Entry]):
    """A trie of pages. A sliding sequence has lost its front, so it offers only long prefixes.

    Its first level is the salt, so a prompt finds only the entries that have its own.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._root = _Node()
        self._entries: dict[Entry, tuple[list[Hashable], list[tuple[_Node, Tokens]]]] = {}

    def add(self, entry: Entry, tokens: Sequence[int], floor: int, salt: str | None) -> None:
        """Offers ``tokens`` at each page boundary from ``floor`` on, and at their very end."""
        self.remove(entry)
        size, length = self._page_size, len(tokens)
        pages = [tuple(tokens[end - size : end]) for end in range(size, length + 1, size)]
        keys: list[Hashable] = [salt, *pages]
        node, path = self._root, []
        for key in keys:
            path.append(node := node.children.setdefault(key, _Node()))
            node.users += 1
        # A repeat of the same prompt replays its last token, and a longer one goes on from there.
        lengths = {*range(-(-floor // size) * size, length, size), length - 1, length}
        offers = [
            (path[n // size], tuple(tokens[n - n % size : n]))
            for n in lengths
            if n >= max(floor, 1)
        ]
        for node, tail in offers:
            node.offers.setdefault(tail, {})[entry] = None
        self._entries[entry] = keys, offers

    def remove(self, entry: Entry) -> None:
        keys, offers = self._entries.pop(entry, ([], []))
        for node, tail in offers:
            del node.offers[tail][entry]
            if not node.offers[tail]:
                del node.offers[tail]
        node = self._root
        for key in keys:
            parent, node = node, node.children[key]
            node.users -= 1
            if not node.users:
                del parent.children[key]

    def find(self, tokens: Sequence[int], limit: int, salt: str | None) -> Match[Entry]:
        """Returns the longest prefix of ``tokens[:limit]`` that an entry offers."""
        size, path = self._page_size, [self._root.children.get(salt) or _Node()]
        for end in range(size, limit + 1, size):
            if (child := path[-1].children.get(tuple(tokens[end - size : end]))) is None:
                break
            path.append(child)
        seen = (len(path) - 1) * size
        for start, node in zip(range(seen, -1, -size), reversed(path), strict=True):
            for end in range(min(start + size - 1, limit), start - 1, -1) if node.offers else ():
                if entries := node.offers.get(tuple(tokens[start:end])):
                    return Match(next(reversed(entries)), end, seen)
        return Match(None, 0, seen)
