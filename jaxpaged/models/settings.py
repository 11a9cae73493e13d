"""Typed access to the values of a config.json, which nobody has checked yet."""

import copy
import numbers
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

# The most that a config may claim. Each is far above any published model.
MAX_LAYERS = 1024
MAX_HEADS = 1024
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

    def changed(self, values: Mapping[str, Any]) -> "Settings":
        """A view with other ``values``, whose reads count as reads of this one."""
        view = copy.copy(self)
        view.values = {**self.values, **values}
        return view

    def get(self, key: str, default: Any, valid: Callable[[Any], bool], wanted: str) -> Any:
        value = self.values[key] if self.has(key) else default
        if value is None or not valid(value):
            found = "missing" if value is None else reprlib.repr(value)
            raise ValueError(f"{self.path}{key} is {found}, but must be {wanted}")
        return value

    def size(self, key: str, default: int | None = None, *, most: int, least: int = 1) -> int:
        def valid(value: Any) -> bool:
            return _is(value, numbers.Integral) and least <= value <= most

        return int(self.get(key, default, valid, f"an integer from {least} to {most}"))

    def number(self, key: str, default: float | None = None) -> float:
        def valid(value: Any) -> bool:
            return _is(value, numbers.Real) and 1e-30 <= value <= 1e30

        return float(self.get(key, default, valid, "a positive number"))

    def flag(self, key: str, default: bool = False) -> bool:
        return self.get(key, default, lambda value: isinstance(value, bool), "true or false")

    def choice(self, key: str, options: Collection[str], default: str | None = None) -> str:
        def valid(value: Any) -> bool:
            return isinstance(value, str) and value in options

        return self.get(key, default, valid, f"one of {', '.join(options)}")

    def section(self, key: str) -> "Settings":
        """The object under ``key``, which is empty if there is none."""
        values = self.get(key, {}, lambda value: isinstance(value, Mapping), "an object")
        return Settings(values, path=f"{self.path}{key}.")

    def under(self, prefix: str) -> "Settings":
        """The keys that start with ``prefix``, without it, for formats whose keys are flat."""
        values = {k.removeprefix(prefix): v for k, v in self.values.items() if k.startswith(prefix)}
        return Settings(values, path=self.path + prefix)


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
