"""Checks single values, whether from a caller or from a file.

Each returns the value in its plain form. It raises ``TypeError`` for the wrong kind of value and
``ValueError`` for one out of range, with a message that starts from ``name``.
"""

import math
import numbers
import re
import reprlib
import sys
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

INT32_MAX = 2**31 - 1
MAX_TEXT_LENGTH = 2**24  # Characters, which is several times the longest context of any model.
_UNITS = {"": 1} | {
    prefix + infix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for infix, base in (("", 1000), ("i", 1024))
}

_brief = reprlib.Repr()  # A value may be of any size and depth.
_brief.maxstring = _brief.maxother = 80


def scalar(value: Any) -> Any:
    """Returns the number in an array with no axes, and any other value as it is."""
    return value.item() if isinstance(value, jax.Array | np.ndarray) and not value.ndim else value


def integer(name: str, value: Any, least: int = 1, most: int = INT32_MAX) -> int:
    value = scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {_brief.repr(value)}")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if int(value) < least else f"at most {most:,}"
        raise ValueError(f"{name} must be {bound}, not {value!s:.80}")
    return int(value)


def number(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {_brief.repr(value)}")
    overflows = isinstance(value, int) and abs(value) > sys.float_info.max
    if overflows or not (least <= float(value) <= most and math.isfinite(value)):
        finite = "finite" if least == -math.inf else f"finite and at least {least}"
        wanted = finite if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {wanted}, not {value!s:.80}")
    return float(value)


def byte_size(name: str, size: int | str) -> int:
    """Reads a number of bytes, or a size such as ``"2GiB"``."""
    if not isinstance(size, str):
        whole = isinstance(size, float) and size.is_integer()
        return integer(f"{name}, in bytes,", int(size) if whole else size, most=2**62)
    match = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+)\s*([kmgt]i?)?b?", size.strip().lower())
    if match is None:
        raise ValueError(f"{name} is {size!r}: give bytes, or a size such as '2GiB' or '500MB'")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def positive(name: str, value: Any) -> float:
    """Checks for a positive number that float32 holds, and whose reciprocal it holds too."""
    return number(name, value, least=1e-30, most=1e30)


def instance(name: str, value: Any, kind: Any, wanted: str) -> Any:
    """Checks for an instance of ``kind``, which the error calls ``wanted``."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, not {_brief.repr(value)}")
    return value


def flag(name: str, value: Any) -> bool:
    return instance(name, value, bool, "true or false")


def text(name: str, value: Any) -> str:
    return instance(name, value, str, "text")


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}, not {_brief.repr(value)}")
    return value


def sequence(name: str, value: Any, length: int | None = None) -> list[Any]:
    instance(name, value, list | tuple, "a list")
    if length not in (None, len(value)):
        raise ValueError(f"{name} must be a list of {length:,} values, not of {len(value):,}")
    return list(value)


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def int32s(name: str, value: Any) -> Any:
    """Returns integers of any shape as an int32 array, which stays on the host if it is there."""
    on_device = isinstance(value, jax.Array) or is_traced(value)
    array = jnp.asarray(value) if on_device else np.asarray(value)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, not {value!r:.80}")
    if isinstance(array, np.ndarray) and (wrapped := array != array.astype(np.int32)).any():
        raise ValueError(f"{array[wrapped][0]} in {name} is out of range: it must fit in int32")
    return array.astype(np.int32)


def token_ids(name: str, value: Any) -> np.ndarray:
    ids = np.asarray(int32s(name, value))
    if ids.ndim != 1:
        raise TypeError(f"{name} must be a flat list of token ids, not {value!r:.80}")
    return ids


def in_vocabulary(name: str, ids: np.ndarray, vocab_size: int) -> None:
    if (outside := (ids < 0) | (ids >= vocab_size)).any():
        raise ValueError(
            f"{name} has the token id {ids[outside][0]}, which is outside the vocabulary: "
            f"use ids from 0 to {vocab_size - 1}"
        )


def slots(value: Any, max_seqs: int) -> Any:
    """Returns one slot or many as a flat array. Their range is checked unless they are traced."""
    flat = int32s("slot", value).ravel()
    if not is_traced(flat):
        for slot in np.asarray(flat):
            integer("slot", slot, least=0, most=max_seqs - 1)
    return flat
