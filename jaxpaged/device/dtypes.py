"""The number formats of weights, activations and pools."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxpaged.device import machine
from pallas_kernels.operands import MOSAIC

_COMPUTE = ("float32", "bfloat16", "float16")


def resolve_dtype(dtype: DTypeLike | None, backend: str = "auto") -> np.dtype:
    """Returns the dtype of weights and activations. None gives the machine's default."""
    if dtype is None:
        dtype = (machine.GPU if backend in MOSAIC else machine.current()).dtype
    return jnp.dtype(dtype_name(dtype, _COMPUTE, "dtype"))


def is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def dtype_name(dtype: DTypeLike, names: Collection[str], what: str) -> str:
    """Returns the name of ``dtype``, which must be one of ``names``."""
    if jax.config.values["jax_enable_x64"]:
        raise ValueError(
            "jax_enable_x64 is on, but page tables and kernels are 32-bit: turn it off, or work "
            "inside `with jax.enable_x64(False):`"
        )
    name = jnp.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    if not isinstance(name, str) or name not in names:
        raise ValueError(f"{what} cannot be {name!r:.80}: use one of {', '.join(names)}")
    return name
