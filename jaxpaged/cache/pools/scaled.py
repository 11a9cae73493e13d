"""Pools in 8 or 4 bits with a scale for each vector, which the kernels read as they lie."""

import dataclasses
from typing import Annotated, Any, NamedTuple, get_args

import jax.numpy as jnp
from jax import Array

import pallas_kernels
from jaxpaged.cache.protocols import KeysValues, PoolFormat
from pallas_kernels import Code, Rows, Scaled
from pallas_kernels.formats import scaled
from pallas_kernels.formats.fp8 import BYTES
from pallas_kernels.operands import MOSAIC, Backend

SEPARATOR = "/"  # In the name of a pair, between that of the keys and that of the values.


class ScaledPool(NamedTuple):
    """The arrays of two ``Scaled``. Saves name them by these fields."""

    keys: Annotated[Array, "... bytes"]
    key_scales: Annotated[Array, "..."]
    values: Annotated[Array, "... bytes"]
    value_scales: Annotated[Array, "..."]


@dataclasses.dataclass(frozen=True)
class ScaledFormat(PoolFormat):
    """Keys in one code, and values in the same or another.

    The kernels do not call ``encode``, so another format must not derive from this one.
    """

    keys: Code
    values: Code
    fp8_as_bytes: bool = False  # XLA on a CPU widens a whole fp8 array to touch any of it.

    backends = get_args(Backend)

    @property
    def name(self) -> str:  # type: ignore[override]
        return SEPARATOR.join(dict.fromkeys([self.keys.value, self.values.value]))

    @property
    def dtype(self) -> jnp.dtype:  # type: ignore[override]
        """The narrowest that holds every stored number exactly. fp8's scales are powers of two."""
        return jnp.dtype(jnp.bfloat16 if self.keys is self.values is Code.FP8 else jnp.float32)

    @property
    def has_coarse_keys(self) -> bool:
        return self.keys is not Code.INT8

    @property
    def kv_type(self) -> tuple[Code, Code]:
        return self.keys, self.values

    @property
    def pallas_dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.bfloat16)

    def encode(self, keys: Array, values: Array) -> ScaledPool:
        return ScaledPool(*self._encode(keys, self.keys), *self._encode(values, self.values))

    def decode(self, stored: ScaledPool) -> KeysValues:
        return KeysValues(*(scaled.decode(x).astype(self.dtype) for x in self._operands(stored)))

    def with_keys(self, stored: ScaledPool, keys: Array) -> ScaledPool:
        return ScaledPool(*self._encode(keys, self.keys), stored.values, stored.value_scales)

    def for_backend(self, backend: Backend) -> "ScaledFormat":
        as_bytes = Code.FP8 in self.kv_type and backend not in MOSAIC
        return dataclasses.replace(self, fp8_as_bytes=as_bytes)

    def prep(
        self,
        q: Array,
        k: Array | None,
        v: Array | None,
        pool: ScaledPool,
        rows: Rows,
        **options: Any,
    ) -> tuple[Array, ScaledPool, Array]:
        q, keys, values, refused = pallas_kernels.prep(
            q, k, v, *self._operands(pool), rows, **options
        )
        assert isinstance(keys, Scaled) and isinstance(values, Scaled)
        return q, ScaledPool(keys.codes, keys.scales, values.codes, values.scales), refused

    def attention(
        self, q: Array, pool: ScaledPool, rows: Rows, **options: Any
    ) -> tuple[Array, Array, Array]:
        return pallas_kernels.attention(q, *self._operands(pool), rows, **options)

    def _encode(self, vectors: Array, code: Code) -> tuple[Array, Array]:
        stored, as_bytes = scaled.encode(vectors, code), code is Code.FP8 and self.fp8_as_bytes
        return stored.codes.view(BYTES) if as_bytes else stored.codes, stored.scales

    def _operands(self, pool: ScaledPool) -> tuple[Scaled, Scaled]:
        return (
            Scaled(pool.keys, pool.key_scales, self.keys),
            Scaled(pool.values, pool.value_scales, self.values),
        )
