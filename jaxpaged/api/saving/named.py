"""Gives the arrays of a pytree names in a save, and reads them back."""

from typing import Any

import jax
import numpy as np

Arrays = dict[str, Any]


def named(prefix: str, tree: Any) -> Arrays:
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(prefix, path): np.atleast_1d(x) for path, x in leaves}


def like(prefix: str, saved: Arrays, empty: Any) -> Any:
    """Returns the arrays that ``named`` gave, with the shapes and dtypes of ``empty``."""

    def one(path: Any, x: Any) -> np.ndarray:  # A save leaves out an array with nothing in it.
        return np.reshape(saved[_name(prefix, path)] if x.size else [], x.shape).astype(x.dtype)

    return jax.tree.map_with_path(one, empty)


def int32s(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.int32)


def _name(prefix: str, path: Any) -> str:
    return f"{prefix}_{jax.tree_util.keystr(path, simple=True, separator='_')}"
