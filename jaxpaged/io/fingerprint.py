"""What makes a model's KV its own. Saved contexts store this, so it must mean the same for ever."""

import dataclasses
import functools
import hashlib
import json
import re
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpaged.cache.retention import Retention
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.weights import named_weights


def fingerprint(model: Any) -> dict[str, Any]:
    spec = model.kv_spec
    weights = {k: (x.shape, x.dtype.name, _checksum(x)) for k, x in named_weights(model).items()}
    listed = sorted((name, *rest, int(checksum)) for name, (*rest, checksum) in weights.items())
    described = {
        "window": spec.windows.get("sliding"),
        "layers": [[x.group, x.q_heads, x.kv_heads, x.head_dim, x.donor] for x in spec.layers],
        "config": _settings(getattr(model, "config", None)),
        "rope": [[rope.magnitude, *rope.frequencies] for rope in spec.ropes],
        "dtype": sorted({dtype for _, dtype, _ in weights.values()}),
        "weights": hashlib.sha256(json.dumps(listed).encode()).hexdigest(),
    }
    return json.loads(json.dumps(described))


def difference(saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """The first way in which two fingerprints differ, in words."""
    for name, value in ours.items():
        if saved[name] == value or (name == "rope" and _same_ropes(saved[name], value)):
            continue
        if name in ("window", "dtype"):
            return f"its {name} is {saved[name]}, and this model's is {value}"
        return f"its {name} and this model's differ"
    return None


def describe_policy(value: Any) -> str:
    """A policy's class and settings. A function is known by its code and what it closes over."""
    if isinstance(value, types.FunctionType):
        closed = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = [value.__code__, value.__defaults__, [x for x in closed if x is not value]]
        return (
            f"{value.__name__}#{hashlib.sha256(describe_policy(parts).encode()).hexdigest()[:12]}"
        )
    if isinstance(value, types.CodeType):
        return describe_policy([value.co_code, value.co_names, value.co_consts])
    if isinstance(value, functools.partial):
        return describe_policy([value.func, value.args, sorted(value.keywords.items())])
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe_policy, value))}]"
    if isinstance(value, Retention):
        settings = sorted((vars(value) | {"interval": value.interval}).items())
        return (
            f"{type(value).__name__}({', '.join(f'{k}={describe_policy(v)}' for k, v in settings)})"
        )
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _same_ropes(saved: list[list[float]], ours: list[list[float]]) -> bool:
    """Machines round a power differently in its last bit."""
    return list(map(len, saved)) == list(map(len, ours)) and all(
        np.allclose(a, b, rtol=1e-6, atol=0) for a, b in zip(saved, ours, strict=True)
    )


def _settings(config: Any) -> dict[str, Any]:
    """Leaves out defaults, so that a setting which a later release adds changes nothing."""
    if not isinstance(config, ModelConfig):
        return {}
    values = dataclasses.asdict(config.on_mesh(None))
    return {
        field.name: values[field.name]
        for field in dataclasses.fields(config)
        if field.name not in ("model_type", "kv_spec", "source")
        and values[field.name] != field.default
    }


@jax.jit
def _checksum(array: Array) -> Array:
    """A sum of integers on the device: quick for any size, and the same on any mesh."""
    bits = lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}").astype(jnp.uint32)
    for axis in range(bits.ndim):
        bits ^= lax.broadcasted_iota(jnp.uint32, bits.shape, axis) * jnp.uint32(0x9E3779B1)
        bits *= jnp.uint32(0x85EBCA6B)
        bits ^= bits >> 15
    return bits.sum(dtype=jnp.uint32)
