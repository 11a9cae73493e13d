"""Pools of plain floats, which every backend's kernels write and read as they lie."""

import dataclasses
from typing import Any, get_args

import numpy as np
from jax import Array

import pallas_kernels
from jaxpaged.cache.protocols import KeysValues, Pool, PoolFormat
from pallas_kernels import Rows
from pallas_kernels.operands import Backend


@dataclasses.dataclass(frozen=True)
class FloatFormat(PoolFormat):
    """Keys and values in one float dtype.

    The kernels do not call ``encode``, so another format must not derive from this one.
    """

    dtype: np.dtype
    backends = get_args(Backend)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.dtype.name

    def encode(self, keys: Array, values: Array) -> KeysValues:
        return KeysValues(keys.astype(self.dtype), values.astype(self.dtype))

    def decode(self, stored: KeysValues) -> KeysValues:
        return stored

    def prep(
        self, q: Array, k: Array | None, v: Array | None, pool: Pool, rows: Rows, **options: Any
    ) -> tuple[Array, Pool, Array]:
        new: list[Any]
        q, *new, refused = pallas_kernels.prep(q, k, v, pool.keys, pool.values, rows, **options)
        return q, KeysValues(*new), refused

    def attention(
        self, q: Array, pool: Pool, rows: Rows, **options: Any
    ) -> tuple[Array, Array, Array]:
        return pallas_kernels.attention(q, pool.keys, pool.values, rows, **options)
