"""Checks a past against a model's layers: its shapes always, and its numbers unless traced."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpaged import validate
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.layer_specs import LatentSpec, LayerSpec, RecurrentSpec
from jaxpaged.device.sharding import to_host

_DTYPES = {"keys": np.float32, "values": np.float32, "bias": np.float32, "positions": np.int32}
_LONGEST = 2**30


def check_past(past: Any, layers: tuple[LayerSpec, ...], name: str = "past") -> Any:
    """Returns a ``Past`` in float32 and int32, or raises with the ``name`` of what is wrong."""
    _check_same_geometry(past.layers, layers, name)
    length = _integer(f"{name}.length", past.length, 0, _LONGEST)
    known_length = None if validate.is_traced(length) else length
    most = _LONGEST if known_length is None else known_length
    rope_offset = _integer(f"{name}.rope_offset", past.rope_offset, -_LONGEST, most)
    has_moved = past.rotations or (not validate.is_traced(rope_offset) and rope_offset)
    owners = [i for i, x in enumerate(layers) if x.has_pages]
    with_values = [i for i in owners if not isinstance(layers[i], LatentSpec)]
    fields = {
        field: _by_layer(
            f"{name}.{field}",
            getattr(past, field),
            with_values if field == "values" else owners,
            dtype,
        )
        for field, dtype in _DTYPES.items()
    }
    rotated = [i for i in owners if layers[i].group == GLOBAL and has_moved]
    fields["rotations"] = _by_layer(f"{name}.rotations", past.rotations, rotated, np.int32)
    for index in owners:
        arrays = {field: x[index] for field, x in fields.items() if index in x}
        _check_shapes(name, index, layers[index], arrays)
        known = {k: to_host(x) for k, x in arrays.items() if not validate.is_traced(x)}
        _check_numbers(name, index, known, known_length)
    fields["states"] = _checked_states(f"{name}.states", past.states, layers)
    return past.replace(**fields, length=length, rope_offset=rope_offset, layers=layers)


def _checked_states(name: str, given: Any, layers: tuple[LayerSpec, ...]) -> dict[int, Any]:
    wanted = {i: x.state for i, x in enumerate(layers) if isinstance(x, RecurrentSpec)}
    validate.instance(name, given, Mapping, "a dict by layer")
    if given.keys() != wanted.keys():
        raise ValueError(
            f"{name} has layers {list(given)}, but the model's recurrent ones are {list(wanted)}"
        )
    states: dict[int, Any] = {}
    for layer, shapes in wanted.items():
        own = validate.instance(f"{name}[{layer}]", given[layer], Mapping, "a dict of arrays")
        states[layer] = {key: _floats(f"{name}[{layer}][{key!r}]", x) for key, x in own.items()}
        if (found := {key: x.shape for key, x in states[layer].items()}) != shapes:
            raise ValueError(f"{name}[{layer}] has the shapes {found}, but must have {shapes}")
        for key, x in states[layer].items():
            if not validate.is_traced(x) and not np.isfinite(to_host(x)).all():
                raise ValueError(f"{name}[{layer}][{key!r}] has NaN or an infinity")
    return states


def _check_same_geometry(
    theirs: tuple[LayerSpec, ...] | None, ours: tuple[LayerSpec, ...], name: str
) -> None:
    if theirs is None:
        return
    validate.instance(f"{name}.layers", theirs, tuple, "a tuple, as model.kv_spec.layers is")
    if theirs == ours:
        return
    cause = f"it has {len(theirs)} layers, and not {len(ours)}"
    if len(theirs) == len(ours):
        index, a, b = next(
            x for x in zip(range(len(ours)), theirs, ours, strict=True) if x[1] != x[2]
        )
        cause = f"in layer {index}, its {_difference(a, b)}"
    raise ValueError(f"{name} comes from a model of another geometry: {cause}")


def _difference(theirs: LayerSpec, ours: LayerSpec) -> str:
    if type(theirs) is not type(ours):
        return f"spec is a {type(theirs).__name__}, and not a {type(ours).__name__}"
    pairs = {
        x.name: (getattr(theirs, x.name), getattr(ours, x.name)) for x in dataclasses.fields(ours)
    }
    field, (a, b) = next((name, pair) for name, pair in pairs.items() if pair[0] != pair[1])
    return "rope differs" if field == "rope" else f"{field} is {a}, and not {b}"


def _integer(name: str, value: Any, least: int, most: int) -> Any:
    if not validate.is_traced(value):
        return validate.integer(name, value, least, most)
    if jnp.ndim(value):
        raise ValueError(f"{name} must be one integer, not an array of shape {value.shape}")
    return validate.int32s(name, value)


def _by_layer(name: str, given: Any, layers: list[int], dtype: Any) -> dict[int, Any]:
    validate.instance(name, given, Mapping, "a dict of arrays by layer")
    if missing := [i for i in layers if i not in given]:
        raise ValueError(f"{name} lacks layers {missing}: it needs each that has keys of its own")
    if others := [i for i in given if i not in layers]:
        raise ValueError(
            f"{name} has layers {others}, which the model lacks or which have no such keys of "
            f"their own: it takes layers {layers}"
        )
    convert = validate.int32s if dtype is np.int32 else _floats
    return {i: convert(f"{name}[{i}]", given[i]) for i in layers}


def _floats(name: str, value: Any) -> Any:
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must be floats, not {array.dtype}")
    return array if array.dtype == np.float32 else array.astype(np.float32)


def _check_shapes(name: str, index: int, layer: LayerSpec, arrays: dict[str, Any]) -> None:
    keys, vector = arrays["keys"], (layer.kv_heads, layer.head_dim)
    if keys.shape[1:] != vector:
        raise ValueError(
            f"{name}.keys[{index}] has the shape {keys.shape}, but that layer of the model needs "
            f"[tokens, kv_heads, dim], which is (tokens, {layer.kv_heads}, {layer.head_dim})"
        )
    by_token = [keys.shape[:1], keys.shape[:2]]
    wanted = {"keys": [keys.shape], "values": [keys.shape], "bias": [keys.shape[:2]]}
    for field, array in arrays.items():
        if array.shape not in (shapes := wanted.get(field, by_token)):
            raise ValueError(
                f"{name}.{field}[{index}] has the shape {array.shape}, but beside keys of the "
                f"shape {keys.shape} it must be {' or '.join(map(str, shapes))}"
            )


def _check_numbers(name: str, index: int, known: dict[str, np.ndarray], length: int | None) -> None:
    for field in [x for x in ("keys", "values", "bias") if x in known]:
        # A maximum keeps any NaN, and needs no array of the same size.
        most, least = known[field].max(initial=0), known[field].min(initial=0)
        if not np.isfinite(most) or (field != "bias" and not np.isfinite(least)):
            found = "NaN" if np.isnan(most) else "an infinity"
            raise ValueError(
                f"{name}.{field}[{index}] has {found}: every number must be finite, but for the "
                "bias of an empty slot, which is -inf"
            )
    if length is None or not {"bias", "positions"} <= known.keys():
        return
    bias, positions = known["bias"], by_head(known["positions"], known["bias"])
    if (outside := (bias > -np.inf) & ((positions < 0) | (positions >= length))).any():
        raise ValueError(
            f"{name}.positions[{index}] is {positions[outside][0]} in a filled slot, but must be "
            f"at least 0 and below its length, which is {length:,}: correct either, or empty the "
            "slot with a bias of -inf"
        )


def by_head(positions: Any, bias: Any) -> Any:
    """Returns a layer's positions in the shape of its bias, ``[tokens, kv_heads]``."""
    columns = positions[:, None] if positions.ndim == 1 else positions
    return positions.__array_namespace__().broadcast_to(columns, bias.shape)
