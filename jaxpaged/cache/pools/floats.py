"""Pools of plain floats, which every backend's kernels write and read as they lie."""

import dataclasses
from typing import Any, get_args

import numpy as np
from jax import Array

import pallas_kernels
from jaxpaged.cache.protocols import KeysValues, Pool, PoolFormat
from pallas_kernels import Rows
from pallas_kernels.formats.fp8 import BYTES, FP8, from_pool, to_pool
from pallas_kernels.operands import MOSAIC, Backend


@dataclasses.dataclass(frozen=True)
class FloatFormat(PoolFormat):
    """Keys and values in one float dtype. fp8 has no scale, so it saturates at ±448.

    The kernels do not call ``encode``, so another format must not derive from this one.
    """

    dtype: np.dtype
    as_bytes: bool = False  # XLA on a CPU widens a whole fp8 array to touch any of it.
    backends = get_args(Backend)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.dtype.name

    def encode(self, keys: Array, values: Array) -> KeysValues:
        stored = BYTES if self.as_bytes else self.dtype
        return KeysValues(to_pool(keys, stored), to_pool(values, stored))

    def decode(self, stored: KeysValues) -> KeysValues:
        return KeysValues(from_pool(stored.keys), from_pool(stored.values))

    def for_backend(self, backend: Backend) -> "FloatFormat":
        return dataclasses.replace(self, as_bytes=self.dtype == FP8 and backend not in MOSAIC)

    def prep(
        self, q: Array, k: Array | None, v: Array | None, pool: Pool, rows: Rows, **options: Any
    ) -> tuple[Array, Pool, Array]:
        q, *new, refused = pallas_kernels.prep(q, k, v, pool.keys, pool.values, rows, **options)
        return q, KeysValues(*new), refused

    def attention(
        self, q: Array, pool: Pool, rows: Rows, **options: Any
    ) -> tuple[Array, Array, Array]:
        return pallas_kernels.attention(q, pool.keys, pool.values, rows, **options)
