"""Checks of arguments that many entry points share."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

INT32_MAX = 2**31 - 1


def integer(name: str, value: Any, least: int = 1, most: int = INT32_MAX) -> int:
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r:.80}")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if int(value) < least else f"at most {most:,}"
        raise ValueError(f"{name} must be {bound}, not {value}")
    return int(value)


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def int32s(name: str, value: Any) -> Any:
    """Integers of any shape as an int32 array, which stays on the host if it is there."""
    array = (
        jnp.asarray(value)
        if isinstance(value, jax.Array) or is_traced(value)
        else np.asarray(value)
    )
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
    """One slot or many, as a flat array. Traced ones cannot be checked."""
    flat = int32s("slot", value).ravel()
    if not is_traced(flat):
        for slot in np.asarray(flat):
            integer("slot", slot, least=0, most=max_seqs - 1)
    return flat
