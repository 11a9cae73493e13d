"""What pages store. A pool format is a file here, and a line in ``FORMATS``."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxpaged.cache.pools.floats import FloatFormat
from jaxpaged.cache.protocols import PoolFormat
from jaxpaged.device.dtypes import dtype_name

FORMATS: dict[str, PoolFormat] = {
    "float32": FloatFormat(jnp.dtype("float32")),
    "bfloat16": FloatFormat(jnp.dtype("bfloat16")),
    "float16": FloatFormat(jnp.dtype("float16")),
    "float8_e4m3fn": FloatFormat(jnp.dtype("float8_e4m3fn")),
}


def resolve_format(kv_dtype: DTypeLike | PoolFormat) -> PoolFormat:
    """Returns the format that a ``kv_dtype`` argument stands for."""
    if isinstance(kv_dtype, PoolFormat):
        return kv_dtype
    return FORMATS[dtype_name(kv_dtype, FORMATS, "the KV dtype")]
