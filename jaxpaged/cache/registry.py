"""The methods and scores whose fields say all that they do.

Such an object is traced only once, and a save records it by name, so that a restored context can
replay it. Any other may read closures and globals, and counts as the user's own code.
"""

import dataclasses
from typing import Any, TypeVar

from jaxpaged.errors import CheckpointError

Class = TypeVar("Class", bound=type)
_CLASSES: dict[str, type] = {}


def register(cls: Class) -> Class:
    """Declares that a frozen dataclass reads nothing but its fields."""
    if (other := _CLASSES.get(cls.__name__, cls)).__module__ != cls.__module__:
        raise ValueError(f"{other.__module__} has a {cls.__name__} already: choose another name")
    _CLASSES[cls.__name__] = cls
    return cls


def is_registered(method: object) -> bool:
    """Returns whether it is of a registered class, as is every function among its fields."""
    if _CLASSES.get(type(method).__name__) is not type(method):
        return False
    return all(is_registered(x) for x in _fields(method).values() if callable(x))


def arguments_of(method: object) -> dict[str, Any]:
    """Returns a registered object's fields as JSON values. A score among them also has a name."""
    return {
        field: {"name": type(x).__name__, **arguments_of(x)} if callable(x) else x
        for field, x in _fields(method).items()
    }


def rebuild(name: str, /, **arguments: Any) -> Any:
    """Makes an object again from its class's name and what ``arguments_of`` gave."""
    for field, value in arguments.items():
        if isinstance(value, dict):
            own = dict(value)
            arguments[field] = rebuild(own.pop("name"), **own)
        elif isinstance(value, list):  # JSON has no tuples.
            arguments[field] = tuple(value)
    if name not in _CLASSES:
        raise CheckpointError(f"this save needs {name}, which is not here: import it, or upgrade")
    return _CLASSES[name](**arguments)


def spelled(method: Any) -> str:
    """Returns a dataclass as a call. A field with ``repr=False`` is left out at its default.

    Saves and outputs store this text, so that is how a later release adds a field.
    """
    fields = [
        x for x in dataclasses.fields(method) if x.repr or getattr(method, x.name) != x.default
    ]
    arguments = ", ".join(f"{x.name}={getattr(method, x.name)!r}" for x in fields)
    return f"{type(method).__name__}({arguments})"


def _fields(method: Any) -> dict[str, Any]:
    return {x.name: getattr(method, x.name) for x in dataclasses.fields(method)}
