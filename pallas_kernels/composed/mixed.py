"""Attention over pools that hold the Hadamard transforms of their keys and values.

The transform keeps dot products, so it moves onto the queries and the output, and no key or value
is ever transformed back.
"""

from collections.abc import Callable

from jax import Array

from pallas_kernels.formats.hadamard import hadamard
from pallas_kernels.formats.scaled import is_mixed
from pallas_kernels.operands import Attended, Pools


def attend_mixed(attend: Callable[[Array], Attended], q: Array, pools: Pools) -> Attended:
    """Runs ``attend``, which reads the pools as they lie, with the transform on either side."""
    keys, values = pools
    out, lse, refused = attend(hadamard(q).astype(q.dtype) if is_mixed(keys) else q)
    return hadamard(out).astype(q.dtype) if is_mixed(values) else out, lse, refused
