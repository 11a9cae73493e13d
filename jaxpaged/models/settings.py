"""The keys of a config.json or a GGUF header, each read through a check from ``validate``."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxpaged import validate

# The most that a config may claim. Each is far above any published model.
MAX_COUNT = 1024  # of layers, heads or experts
MAX_HEAD_DIM = 4096
MAX_WIDTH = 2**20
MAX_VOCAB = 2**24
MAX_POSITIONS = 2**30


class Settings:
    """Getters that raise ``ValueError`` naming the key, and remember the keys asked for.

    A missing or null key takes the getter's default. With no default, it is an error.
    """

    def __init__(
        self, values: Mapping[str, Any], overrides: Mapping[str, Any] | None = None, path: str = ""
    ) -> None:
        self.overrides = dict(overrides or {})
        self.values = {**values, **self.overrides}
        self.path = path
        self.asked: set[str] = set()

    def has(self, key: str) -> bool:
        self.asked.add(key)
        return self.values.get(key) is not None

    def default(self, **values: Any) -> None:
        """Fills in the keys that are missing. A null stays null."""
        self.values = values | self.values

    def prefer(self, alias: str, key: str) -> None:
        """Lets another spelling stand for ``key``, unless that is overridden."""
        if self.has(alias) and key not in self.overrides:
            self.values[key] = self.values[alias]
        self.values.pop(alias, None)  # Or it would undo the override when a save is read.

    def only(self, key: str, *implemented: Any) -> None:
        """Refuses a setting that is there, and has none of the values that are implemented."""
        if self.has(key) and self.values[key] not in implemented:
            raise ValueError(
                f"{self.path}{key} is {self.values[key]!r:.80}, but only "
                f"{' or '.join(map(repr, implemented))} is implemented"
            )

    def changed(self, values: Mapping[str, Any]) -> "Settings":
        """Returns a view with other ``values``, whose reads count as reads of this one."""
        view = copy.copy(self)
        view.values = {**self.values, **values}
        return view

    def get(self, key: str, default: Any, check: Callable[..., Any], *limits: Any) -> Any:
        """Returns the value, once it has passed ``check(name, value, *limits)``."""
        value = self.values[key] if self.has(key) else default
        if value is None:
            raise ValueError(f"{self.path}{key} is missing")
        try:
            return check(f"{self.path}{key}", value, *limits)
        except TypeError as error:  # In a file, the wrong type is one more bad value.
            raise ValueError(str(error)) from None

    def each(self, key: str, check: Callable[..., Any], *limits: Any) -> list[Any]:
        """Returns a list whose items all pass ``check``."""

        def check_items(name: str, items: Any) -> list[Any]:
            return [check(f"each of {name}", x, *limits) for x in validate.sequence(name, items)]

        return self.get(key, None, check_items)

    def size(
        self, key: str, default: int | None = None, least: int = 1, most: int = MAX_WIDTH
    ) -> int:
        """Reads a width, such as a hidden size."""
        return self.get(key, default, validate.integer, least, most)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        """Reads a number of layers, heads or experts, which has a lower limit than a width."""
        return self.size(key, default, least, MAX_COUNT)

    def number(self, key: str, default: float | None = None) -> float:
        return self.get(key, default, validate.positive)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.get(key, default, validate.flag)

    def choice(self, key: str, options: Collection[str], default: str | None = None) -> str:
        return self.get(key, default, validate.choice, options)

    def text(self, key: str) -> str | None:
        """Returns a string, or None if the key is missing."""
        return self.get(key, None, validate.text) if self.has(key) else None

    def section(self, key: str) -> "Settings":
        """Returns the object under ``key``, which is empty if there is none."""
        values = self.get(key, {}, validate.instance, Mapping, "an object")
        return Settings(values, path=f"{self.path}{key}.")

    def under(self, prefix: str) -> "Settings":
        """Returns the keys that start with ``prefix``, without it, for flat formats."""
        values = {k.removeprefix(prefix): v for k, v in self.values.items() if k.startswith(prefix)}
        return Settings(values, path=self.path + prefix)
