"""Tensor parallelism over a mesh's ``"model"`` axis. With no mesh, each of these does nothing."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, NamedSharding
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from jaxpaged import validate

AXIS = "model"
T = TypeVar("T")


def devices(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.shape[AXIS]


def along(axis: int | None) -> PartitionSpec:
    """Returns the spec that splits this axis of an array, or with None replicates it."""
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)


def sharding(mesh: Mesh | None, axis: int | None = None) -> NamedSharding | None:
    return None if mesh is None else NamedSharding(mesh, along(axis))


def place(array: np.ndarray, mesh: Mesh | None, axis: int | None = None) -> Array:
    """Gives each device its part of a host array, and no device the whole."""
    if mesh is None:
        return jax.device_put(array, may_alias=True)
    layout = NamedSharding(mesh, along(axis))
    return jax.make_array_from_callback(array.shape, layout, array.__getitem__)


def replicated(tree: T, mesh: Mesh | None) -> T:
    if mesh is None:
        return tree
    put = jax.lax.with_sharding_constraint if validate.is_traced(tree) else jax.device_put
    return put(tree, sharding(mesh))


def split(fn: Callable[..., T], mesh: Mesh | None, inputs: Any, outputs: Any) -> Callable[..., T]:
    """Makes ``fn`` run on each device's part. ``inputs`` and ``outputs`` are trees of specs."""
    if mesh is None:
        return fn
    return jax.shard_map(fn, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def to_host(array: Any) -> np.ndarray:
    """Returns the whole array. If other hosts have parts of it, they must all call this."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def from_each_host(value: Any, mesh: Mesh | None) -> np.ndarray:
    """Returns every host's ``value``, stacked. All hosts must call this."""
    if mesh is None or not mesh.is_multi_process:
        return np.asarray(value)[None]
    return np.asarray(multihost_utils.process_allgather(np.asarray(value)))
