"""What pages store. A pool format is a file here, and a line in ``FORMATS``."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxpaged.cache.pools.floats import FloatFormat
from jaxpaged.cache.pools.scaled import SEPARATOR, ScaledFormat
from jaxpaged.cache.protocols import PoolFormat
from jaxpaged.device.dtypes import dtype_name
from pallas_kernels import Code

KvDtype = DTypeLike | Mapping[str, DTypeLike] | PoolFormat

FORMATS: dict[str, PoolFormat] = {
    "float32": FloatFormat(jnp.dtype("float32")),
    "bfloat16": FloatFormat(jnp.dtype("bfloat16")),
    "float16": FloatFormat(jnp.dtype("float16")),
    "float8_e4m3fn": ScaledFormat(Code.FP8, Code.FP8),
    "int8": ScaledFormat(Code.INT8, Code.INT8),
    "int4": ScaledFormat(Code.INT4, Code.INT4),
}


def resolve_format(kv_dtype: KvDtype) -> PoolFormat:
    """Returns the format that a ``kv_dtype`` argument stands for."""
    if isinstance(kv_dtype, PoolFormat):
        return kv_dtype
    if isinstance(kv_dtype, str) and SEPARATOR in kv_dtype:
        return _pair(*kv_dtype.split(SEPARATOR, 1))
    if isinstance(kv_dtype, Mapping) and kv_dtype.keys() == {"keys", "values"}:
        return _pair(kv_dtype["keys"], kv_dtype["values"])
    if isinstance(kv_dtype, Mapping | tuple | list):
        raise ValueError(
            f"the KV dtype cannot be {kv_dtype!r:.80}: write a pair as "
            '{"keys": "int8", "values": "int4"}'
        )
    return FORMATS[dtype_name(kv_dtype, FORMATS, "the KV dtype")]


def _pair(of_keys: DTypeLike, of_values: DTypeLike) -> PoolFormat:
    keys = FORMATS[dtype_name(of_keys, FORMATS, "the KV dtype of keys")]
    values = FORMATS[dtype_name(of_values, FORMATS, "the KV dtype of values")]
    if isinstance(keys, ScaledFormat) and isinstance(values, ScaledFormat):
        return ScaledFormat(keys.keys, values.values)
    if keys != values:
        raise ValueError(
            f"keys in {keys.name} cannot be paired with values in {values.name}: "
            f"choose each from {', '.join(x.value for x in Code)}"
        )
    return keys
