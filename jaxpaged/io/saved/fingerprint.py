"""Identifies the model of a saved context. Saves store this, so its meaning must never change."""

import dataclasses
import functools
import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxpaged.device.dtypes import is_float
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.weights.encoding import slabs
from jaxpaged.models.weights.sources import named_weights
from pallas_kernels.formats.blocks import Matrix, is_quantised
from pallas_kernels.xla.dequantize import dequantize


def fingerprint(model: Any, dtype: np.dtype) -> dict[str, Any]:
    """Describes a model. A matrix in any form counts as its values in ``dtype``."""
    spec, weights = model.kv_spec, {}
    for name, x in named_weights(model).items():
        wide = dtype if is_quantised(x) or is_float(x) else x.dtype
        parts: Any = ((x[s], s.start) for s in slabs(x.shape)) if is_quantised(x) else [(x, 0)]
        weights[name] = x.shape, wide.name, [_checksum(*part, wide) for part in parts]
    listed = sorted(
        (name, *rest, sum(map(int, sums)) % 2**32) for name, (*rest, sums) in weights.items()
    )
    described = {
        "window": spec.windows.get("sliding"),
        "layers": [[x.group, x.q_heads, x.kv_heads, x.head_dim, x.donor] for x in spec.layers],
        "config": _settings(model),
        "rope": [[rope.magnitude, *rope.frequencies] for rope in spec.ropes],
        "dtype": sorted({dtype for _, dtype, _ in weights.values()}),
        "weights": hashlib.sha256(json.dumps(listed).encode()).hexdigest(),
    }
    return json.loads(json.dumps(described))


def digest(described: dict[str, Any]) -> str:
    """Returns a short hash of a fingerprint. RoPE is rounded, as its last bit varies."""
    ropes = [[f"{x:.4g}" for x in rope] for rope in described["rope"]]
    program = described["computation"] and described["computation"]["program"]
    exact = described | {"rope": ropes, "computation": program}
    return hashlib.sha256(json.dumps(exact).encode()).hexdigest()[:32]


def difference(saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """Returns the first way in which two fingerprints differ, in words, or None."""
    for name, value in ours.items():
        if name == "computation":  # It may differ for one model, so it is compared apart.
            continue
        if saved[name] == value or (name == "rope" and _same_ropes(saved[name], value)):
            continue
        if name in ("window", "dtype"):
            return f"its {name} is {saved[name]}, and this model's is {value}"
        return f"its {name} and this model's differ"
    return None


def _same_ropes(saved: list[list[float]], ours: list[list[float]]) -> bool:
    """Compares frequencies up to the last bit, which machines round differently."""
    return list(map(len, saved)) == list(map(len, ours)) and all(
        np.allclose(a, b, rtol=1e-6, atol=0) for a, b in zip(saved, ours, strict=True)
    )


def _settings(model: Any) -> dict[str, Any]:
    """Returns the settings that are not defaults, so that new ones leave old saves valid."""
    if not isinstance(config := getattr(model, "config", None), ModelConfig):
        return {
            ".".join(map(str, (*path, name))): value
            for path, node in nnx.iter_graph(model)
            for name, value in (vars(node).items() if isinstance(node, nnx.Module) else ())
            if isinstance(value, int | float | str)
            and not name.startswith("_")
            and name != "widens_to"
        }
    values = dataclasses.asdict(config.on_mesh(None))
    return {
        field.name: values[field.name]
        for field in dataclasses.fields(config)
        if field.name not in ("model_type", "kv_spec", "source")
        and values[field.name] != field.default
    }


@functools.partial(jax.jit, static_argnums=2)
def _checksum(rows: Matrix, first_row: int, dtype: np.dtype) -> Array:
    """Returns a sum of integers on the device, which is the same on any mesh."""
    array = dequantize(rows, jnp.uint8 if dtype == jnp.bool else dtype)
    bits = lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}").astype(jnp.uint32)
    for axis in range(bits.ndim):
        first = jnp.uint32(0 if axis else first_row)
        index = lax.broadcasted_iota(jnp.uint32, bits.shape, axis) + first
        bits ^= index * jnp.uint32(0x9E3779B1)
        bits *= jnp.uint32(0x85EBCA6B)
        bits ^= bits >> 15
    return bits.sum(dtype=jnp.uint32)
