"""Tells whether a context was saved from a model that computes what ours does.

Its config and weights have matched already. See docs/formats.md.
"""

import functools
import hashlib
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pallas_kernels
from jaxpaged.device.sharding import devices, to_host
from jaxpaged.models.computation import as_built, sample_run
from jaxpaged.models.serving.flat_model import FlatModel

Computation = dict[str, Any] | None  # None for an unedited built-in model.

_sample_numbers = jax.jit(lambda model: sample_run(model.runnable())[0])


def describe(model: FlatModel) -> Computation:
    if model.program is None:
        return None
    model.check_unchanged()
    is_repeatable = not model.program.calls_back
    return {
        "program": model.program.digest,
        "tracer": _tracer(model) if is_repeatable else None,
        "sample": _sample(model),
    }


def is_same_program(saved: Computation, ours: Computation) -> bool:
    return (saved and saved["program"]) == (ours and ours["program"])


def is_another_model(saved: Computation, ours: Computation, model: FlatModel) -> bool:
    """Compares the outputs of two programs, since another JAX or mesh changes a program too."""
    if saved is None:
        if (unedited := as_built(model.build())) is None:
            return True
        saved = {"sample": _sample(FlatModel.of(unedited, model.dtype, model.form))}
    sample = ours["sample"] if ours else _sample(model)
    tolerance = 0.01 if model.dtype.itemsize > 2 else 0.2  # More than two machines' rounding.
    distance = np.linalg.norm(np.subtract(saved["sample"], sample))
    return bool(distance > tolerance * np.linalg.norm(sample))


def were_traced_alike(saved: Computation, ours: Computation) -> bool:
    """Returns whether the same model would have given the same program in both cases."""
    return bool(saved and ours and ours["tracer"] and saved["tracer"] == ours["tracer"])


def _sample(model: FlatModel) -> list[float]:
    return np.nan_to_num(to_host(_sample_numbers(model))).tolist()


def _tracer(model: FlatModel) -> str:
    layout = model.form.value, devices(model.build().kv_spec.mesh), jax.default_backend()
    return hashlib.sha256(f"{layout} {_software()}".encode()).hexdigest()


@functools.cache
def _software() -> str:
    """Identifies our own source, and every package that the code of a model might call."""
    digest = hashlib.sha256()
    for package in (Path(__file__).parents[2], Path(pallas_kernels.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return (
        f"{digest.hexdigest()} {sorted(f'{x.name} {x.version}' for x in metadata.distributions())}"
    )
