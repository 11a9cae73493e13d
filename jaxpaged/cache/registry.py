"""The methods and scores whose fields say all that they do.

Such an object is traced only once, and a save records it by name, so that a restored context can
replay it. Any other may read closures and globals, and counts as the user's own code.
"""

import dataclasses
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)
_CLASSES: dict[str, type] = {}


def register(cls: Class) -> Class:
    """Declares that a frozen dataclass reads nothing but its fields."""
    _CLASSES[cls.__name__] = cls
    return cls


def is_declared(method: object) -> bool:
    """Returns whether it is of a registered class, as is every function among its fields."""
    if _CLASSES.get(type(method).__name__) is not type(method):
        return False
    return all(is_declared(x) for x in _fields(method).values() if callable(x))


def arguments_of(method: object) -> dict[str, Any]:
    """Returns a declared object's fields as JSON values. A score among them also has a name."""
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
    return _CLASSES[name](**arguments)


def _fields(method: Any) -> dict[str, Any]:
    return {x.name: getattr(method, x.name) for x in dataclasses.fields(method)}
