"""The definitions, in float64 NumPy on the host, for sound rows. They read only live tokens."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from pallas_kernels.formats.fp8 import FP8
from pallas_kernels.formats.scaled import Code, Scaled
from pallas_kernels.operands import Norms, Packed, RopeTable, Rows


def tokens_of(rows: Rows) -> Iterator[tuple[int, int, int]]:
    """Yields the row, packed index and position of every token."""
    bounds, lengths = np.asarray(rows.q_indptr).tolist(), np.asarray(rows.kv_lens).tolist()
    for row, length in enumerate(lengths):
        for token in range(bounds[row], bounds[row + 1]):
            yield row, token, length - (bounds[row + 1] - token)


def locate(
    rows: Rows, row: int, positions: ArrayLike, page_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pages and offsets of a row's positions."""
    page, offset = np.divmod(positions, page_size)
    entry = int(rows.page_indptr[row]) + page - _origin(rows, row)
    return np.asarray(rows.page_indices)[entry], offset


def _in_pool(rows: Rows, pages: np.ndarray, pool: np.ndarray) -> np.ndarray:
    layer = rows.layer
    return pages if layer is None else pages + int(layer.index) * (len(pool) // layer.count)


def packed_tokens(rows: Rows, row: int, pool: np.ndarray) -> np.ndarray:
    """Returns the tokens of all the cells that a row lists, as ``Packed`` numbers them."""
    listed = np.asarray(rows.page_indices)[
        int(rows.page_indptr[row]) : int(rows.page_indptr[row + 1])
    ]
    by_layer = pool.reshape(rows.layer.count if rows.layer else 1, -1, *pool.shape[1:])
    return by_layer.take(listed, axis=1, mode="clip").swapaxes(0, 1).reshape(-1, pool.shape[3])


def prep(
    q: ArrayLike,
    k: ArrayLike | None,
    v: ArrayLike | None,
    k_pool: ArrayLike | Scaled,
    v_pool: ArrayLike | Scaled,
    rows: Rows,
    *,
    rope: RopeTable | None = None,
    norms: Norms = Norms(),  # noqa: B008 (immutable)
    rope_offset: ArrayLike | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns Q and the pools of ``pallas_kernels.prep``, before rounding."""

    def rms_norm(x: np.ndarray) -> np.ndarray:
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + norms.eps)

    def norm_rope(x: np.ndarray, weight: ArrayLike | None, position: int) -> np.ndarray:
        if weight is not None:
            x = rms_norm(x) * as_floats(weight)
        real, imaginary = np.split(x, 2, axis=-1)
        z = real + 1j * imaginary
        if rope is not None:
            turn = np.asarray(rope.cos)[position] + 1j * np.asarray(rope.sin)[position]
            z[:, : len(turn)] *= turn
        return np.concatenate([z.real, z.imag], axis=-1)

    q, k_pool, v_pool = as_floats(q), as_floats(k_pool), as_floats(v_pool)
    new_q = np.zeros_like(q)
    for row, token, position in tokens_of(rows):
        rotation = position - (0 if rope_offset is None else int(np.asarray(rope_offset)[row]))
        new_q[token] = norm_rope(q[token], norms.q, rotation)
        if k is not None:
            page, offset = locate(rows, row, position, k_pool.shape[2])
            page = _in_pool(rows, page, k_pool)
            key, value = (as_floats(np.asarray(x)[token]) for x in (k, k if v is None else v))
            k_pool[page, :, offset] = norm_rope(key, norms.k, rotation)
            v_pool[page, :, offset] = rms_norm(value) if norms.v else value
    return new_q, k_pool, v_pool


def attention(
    q: ArrayLike,
    k_pool: ArrayLike | Scaled,
    v_pool: ArrayLike | Scaled,
    rows: Rows,
    *,
    scale: float,
    window: int | None = None,
    vacant: ArrayLike | None = None,
    packed: Packed | None = None,
    bias: ArrayLike | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the output and LSE of ``pallas_kernels.attention``, before rounding."""
    q, k_pool, v_pool = as_floats(q), as_floats(k_pool), as_floats(v_pool)
    _, kv_heads, page_size, dim = k_pool.shape
    pools = (
        k_pool,
        v_pool,
        (np.zeros(k_pool.shape[:3]) if bias is None else as_floats(bias))[..., None],
    )
    groups = q.reshape(len(q), kv_heads, -1, dim)
    out, lse = np.zeros_like(groups), np.full(groups.shape[:3], -np.inf)
    vacant = np.zeros((len(rows.kv_lens), kv_heads), int) if vacant is None else np.asarray(vacant)
    for row, token, position in tokens_of(rows):
        first = 0 if window is None else position - window + 1
        if rows.first_visible is not None:
            first = int(rows.first_visible[token])
        for head, empty in enumerate(vacant[row].tolist()):
            first_held = _origin(rows, row) * page_size + max(empty, 0)
            visible = np.arange(max(first, first_held), position + 1)
            pages, offsets = locate(rows, row, visible, page_size)
            seen = [x[_in_pool(rows, pages, x), head, offsets] for x in pools]
            if packed is not None:
                start, count = (int(np.asarray(x)[row, head]) for x in packed)
                run = slice(start, start + max(count, 0))
                runs = [packed_tokens(rows, row, x)[run] for x in pools]
                seen = [np.concatenate(pair) for pair in zip(runs, seen, strict=True)]
            keys, values, biases = seen
            if (biases != -np.inf).any():
                scores = scale * groups[token, head] @ keys.T + biases.T
                lse[token, head] = np.logaddexp.reduce(scores, axis=-1)
                weights = np.exp(scores - lse[token, head, :, None])
                out[token, head] = weights @ values
    return out.reshape(q.shape), lse.reshape(q.shape[:2])


def _origin(rows: Rows, row: int) -> int:
    return 0 if rows.page_origin is None else int(rows.page_origin[row])


def decode(stored: Scaled) -> np.ndarray:
    """Returns the vectors that codes and scales stand for."""
    codes, scales = np.asarray(stored.codes), np.ascontiguousarray(stored.scales)[..., None]
    if stored.code is Code.FP8:
        return as_floats(codes.view(FP8)) * scales
    if stored.code is Code.INT4:
        unsigned = np.concatenate([codes % 16, codes // 16], axis=-1).astype(int)
        codes = np.where(unsigned < 8, unsigned, unsigned - 16)
        scales = scales.view(jnp.bfloat16).repeat(codes.shape[-1] // 2, axis=-1)
    return hadamard(codes * as_floats(scales))


def hadamard(x: np.ndarray) -> np.ndarray:
    """Multiplies each block of the last axis by the orthogonal Hadamard matrix."""
    size = math.gcd(x.shape[-1], 2**30)
    signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    return (x.reshape(-1, size) @ signs).reshape(x.shape) / math.sqrt(size)


def as_floats(x: ArrayLike | Scaled) -> np.ndarray:
    """Returns the float64 numbers of an array or a scaled pool."""
    return decode(x) if isinstance(x, Scaled) else np.asarray(x).astype(np.float64)
