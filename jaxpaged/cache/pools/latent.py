"""Pools for latent attention, which hold one vector a token. It is both the key and the value."""

import dataclasses
from typing import Annotated, Any, NamedTuple, get_args

import numpy as np
from jax import Array

from jaxpaged.cache.pools.floats import FloatFormat
from jaxpaged.cache.pools.scaled import ScaledFormat, ScaledPool
from jaxpaged.cache.protocols import KeysValues, Pool, PoolFormat
from pallas_kernels import Rows
from pallas_kernels.formats.scaled import KvType
from pallas_kernels.operands import Backend


class LatentPool(NamedTuple):
    """Saves name the arrays by these fields."""

    latents: Annotated[Array, "... dim"]


class ScaledLatentPool(NamedTuple):
    latents: Annotated[Array, "... bytes"]
    latent_scales: Annotated[Array, "..."]


@dataclasses.dataclass(frozen=True)
class LatentFormat(PoolFormat):
    """The keys of another format, which its kernels read as the values too.

    XLA writes them, since those kernels would write a second pool.
    """

    inner: PoolFormat
    backends = get_args(Backend)

    def __post_init__(self) -> None:
        inner = self.inner
        has_one_code = isinstance(inner, ScaledFormat) and inner.keys is inner.values
        if not (has_one_code or isinstance(inner, FloatFormat)):
            raise ValueError(
                f"latent attention stores one vector for keys and values alike, so its KV dtype "
                f"cannot be {inner.name}: name one float type, int8 or int4"
            )

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.inner.name

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.inner.dtype

    @property
    def has_coarse_keys(self) -> bool:
        return self.inner.has_coarse_keys

    @property
    def kv_type(self) -> KvType:
        return self.inner.kv_type

    @property
    def pallas_dtype(self) -> np.dtype:
        return self.inner.pallas_dtype

    def encode(self, keys: Array, values: Array) -> Pool:
        both = self.inner.encode(keys, keys)
        if isinstance(both, ScaledPool):
            return ScaledLatentPool(both.keys, both.key_scales)
        return LatentPool(both.keys)

    def decode(self, stored: Pool) -> KeysValues:
        return self.inner.decode(self._twice(stored))

    def for_backend(self, backend: Backend) -> "LatentFormat":
        return LatentFormat(self.inner.for_backend(backend))

    def attention(
        self, q: Array, pool: Pool, rows: Rows, **options: Any
    ) -> tuple[Array, Array, Array]:
        return self.inner.attention(q, self._twice(pool), rows, **options)

    def _twice(self, stored: Pool) -> Pool:
        both = ScaledPool if isinstance(self.inner, ScaledFormat) else KeysValues
        return both(*stored, *stored)
