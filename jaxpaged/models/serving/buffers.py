"""Copies one weight for the engine, or shares the caller's buffer with it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding

from jaxpaged.device.dtypes import is_float
from jaxpaged.device.sharding import devices, place, to_host
from jaxpaged.models.weights.encoding import encode, slabs
from jaxpaged.models.weights.forms import Encoding, encoding_of
from pallas_kernels.formats.blocks import BlockType, Quantised, array_of
from pallas_kernels.xla.dequantize import dequantize


def is_float_weight(x: Any) -> bool:
    """Returns whether it holds floats, quantised or not, and not indices or a key."""
    return isinstance(x, Quantised) or is_float(x)


def copy_weight(x: Any, encoding: Encoding, like: Any = None) -> Any:
    """Copies ``x`` into ``encoding``, on the devices of ``like`` or else on its own."""
    if not isinstance(encoding, BlockType) and not isinstance(x, Quantised):
        if like is None:
            return jnp.array(x, encoding, copy=True)
        x = x.astype(encoding)
    elif encoding_of(x) != encoding:
        like = x if like is None else like
        x = encode(jax.tree.map(to_host, x).__getitem__, x.shape, encoding)
    target = array_of(x if like is None else like)
    return jax.tree.map(lambda array: _copy_to(array, target), x)


def can_hold(like: Any, new: Any, dtype: np.dtype) -> bool:
    """Returns whether ``like``'s encoding holds ``new`` as exactly as ``dtype`` would."""
    if not is_float_weight(like) or encoding_of(like) in (dtype, encoding_of(new)):
        return True
    for rows in slabs(like.shape):
        wanted = dequantize(new[rows], dtype)
        held = like[rows] if isinstance(like, Quantised) else wanted.astype(like.dtype)
        if not jnp.array_equal(dequantize(held, dtype), wanted, equal_nan=True):
            return False
    return True


def share_weight(name: str, x: Any, encoding: Encoding, asker: str, like: Any = None) -> Any:
    """Returns ``x`` without a copy, or raises if its encoding or devices are not the engine's."""
    if not isinstance(array := array_of(x), Array):
        raise needs_copy(f"weight {name} is a {type(array).__name__}, and not a JAX array")
    if (actual := encoding_of(x)) != encoding:
        raise needs_copy(f"weight {name} is {actual.name}, and {asker} holds it in {encoding.name}")
    # A constant made from a Python number loses its weak type in training, which would recompile.
    x = x.astype(encoding) if jax.typeof(array).weak_type else x
    if like is None:
        return x
    like = array_of(like)
    if not _same_place(array, like):
        raise needs_copy(f"weight {name} is on {array.sharding}, and served on {like.sharding}")
    if array.committed and not like.committed:
        raise needs_copy(f"weight {name} is committed to its device, and the served one is not")
    return jax.device_put(x, like.sharding, may_alias=True) if like.committed else x


def needs_copy(cause: str) -> ValueError:
    return ValueError(
        f"copy_weights=False cannot share the buffers, because {cause}: "
        "make them agree, or pass copy_weights=True"
    )


def _copy_to(new: Any, like: Any) -> Array:
    """Copies an array to the devices of ``like``, split as that is if they divide it."""
    if not getattr(like, "committed", False):
        pinned = getattr(new, "committed", False)  # Which `jit` would take for another signature.
        return jax.device_put(np.array(to_host(new)) if pinned else new, may_alias=False)
    if new.shape == like.shape or not isinstance(like.sharding, NamedSharding):
        across_hosts = not like.is_fully_addressable and not _same_place(new, like)
        return jax.device_put(to_host(new) if across_hosts else new, like.sharding, may_alias=False)
    mesh: Any = like.sharding.mesh
    axes = [i for i, x in enumerate(like.sharding.spec) if x and not new.shape[i] % devices(mesh)]
    return place(to_host(new), mesh, axes[0] if axes else None)


def _same_place(new: Any, like: Array) -> bool:
    return isinstance(new, Array) and new.sharding.is_equivalent_to(like.sharding, like.ndim)
