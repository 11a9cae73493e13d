"""What makes a model's KV its own. Saved contexts store this, so it must mean the same for ever."""

import dataclasses
import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxpaged.models.config import ModelConfig
from jaxpaged.models.weights import named_weights


def fingerprint(model: Any) -> dict[str, Any]:
    spec = model.kv_spec
    weights = {k: (x.shape, x.dtype.name, _checksum(x)) for k, x in named_weights(model).items()}
    listed = sorted((name, *rest, int(checksum)) for name, (*rest, checksum) in weights.items())
    described = {
        "window": spec.windows.get("sliding"),
        "layers": [[x.group, x.q_heads, x.kv_heads, x.head_dim, x.donor] for x in spec.layers],
        "config": _settings(model),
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


def _same_ropes(saved: list[list[float]], ours: list[list[float]]) -> bool:
    """Machines round a power differently in its last bit."""
    return list(map(len, saved)) == list(map(len, ours)) and all(
        np.allclose(a, b, rtol=1e-6, atol=0) for a, b in zip(saved, ours, strict=True)
    )


def _settings(model: Any) -> dict[str, Any]:
    """Leaves out defaults, so that a setting which a later release adds changes nothing."""
    if not isinstance(config := getattr(model, "config", None), ModelConfig):
        return {
            ".".join(map(str, (*path, name))): value
            for path, node in nnx.iter_graph(model)
            for name, value in (vars(node).items() if isinstance(node, nnx.Module) else ())
            if isinstance(value, int | float | str) and not name.startswith("_")
        }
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
    array = array.astype(jnp.uint8) if array.dtype == bool else array
    bits = lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}").astype(jnp.uint32)
    for axis in range(bits.ndim):
        bits ^= lax.broadcasted_iota(jnp.uint32, bits.shape, axis) * jnp.uint32(0x9E3779B1)
        bits *= jnp.uint32(0x85EBCA6B)
        bits ^= bits >> 15
    return bits.sum(dtype=jnp.uint32)
