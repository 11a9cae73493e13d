"""Tells one version of the code from another, so that a result is not reused after an edit."""

import functools
import hashlib
import inspect
import linecache
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).parents[2]
_MEASURING = (
    *("experiments/ablations/*.py", "experiments/timing.py"),
    *("jaxpaged/**/*.py", "pallas_kernels/**/*.py", "pallas_kernels/native/src/*"),
)
_ONLY_DRAWING = "plots.py"


def digest(measure: Any) -> str:
    """Hashes the library, the ablations, and the file or notebook cell that has `measure`."""
    own = linecache.getlines(inspect.getfile(getattr(measure, "func", measure)))
    return hashlib.sha256(_checkout() + "".join(own).encode()).hexdigest()[:16]


@functools.cache  # An edit does not reach a process that is running.
def _checkout() -> bytes:
    paths = [path for pattern in _MEASURING for path in sorted(CHECKOUT.glob(pattern))]
    return b"\0".join(x.read_bytes() for x in paths if x.is_file() and x.name != _ONLY_DRAWING)
