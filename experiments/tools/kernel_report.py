"""Prints what each kernel uses on sm_90 at the benchmark's sizes, with no card.

It needs the ``cubin`` extra, and ``JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1``.
"""

import argparse
import math
import re
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from experiments.benchmarks.gpu.cases import Case, draw, page_table
from experiments.benchmarks.gpu.decode import least_bytes
from experiments.benchmarks.gpu.prefill import least_flops
from experiments.benchmarks.gpu.sizes import FULL, GEMMA, Batch, Heads
from experiments.tools import offline
from jaxpaged.models.families import parse_config
from pallas_kernels import Layer, Norms, Packed, RopeTable, Rows, attention, prep
from pallas_kernels.mosaic import decode, ops, prefill, stream, tuning, work
from pallas_kernels.mosaic.segments import Edits
from pallas_kernels.operands import Mode
from pallas_kernels.target import Target

H100 = Target(sm=90, cores=132)
_LAYERS = 8  # In the pools, with `--compressed`.
_VIEWS = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "custom-call"}


class Cost(NamedTuple):
    build: offline.Build
    bytes: int  # That the kernel's thread blocks load and store.
    least_bytes: int
    flops: int = 0  # On the tensor cores.
    least_flops: int = 0


def xla_bytes(hlo: str) -> int:
    """The operands and results, whole, of every pass that XLA runs around the kernel."""
    sizes: dict[str, int] = {}
    total, entry = 0, hlo[hlo.index("\nENTRY") :]
    for name, result, op, operands in re.findall(r"(%\S+) = (.+?) ([\w-]+)\(([^)]*)\)", entry):
        sizes[name] = sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
            for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
        )
        if op not in _VIEWS:
            total += sizes[name] + sum(sizes[x] for x in re.findall(r"%[\w.-]+", operands))
    return total


def pieces(kernel: str, heads: Heads, batch: Batch) -> tuple[np.ndarray, int]:
    """Intercepts the launch, for the keys of each live split or tile, and the bytes it stores."""

    def launched(rows: Rows) -> tuple[Array, Array, int]:
        q, pool, _ = draw(heads, batch).layers[0]  # Only their shapes survive compilation.
        plan = work.plan(rows, len(q), pool, None, "mixed")
        attend = decode.decode if kernel == "decode" else prefill.prefill
        with mock.patch.object(ops, "launch", side_effect=_zeros) as launch:
            attend(
                H100,
                q,
                stream.Paged(pool, pool, rows.page_indices),
                Edits(),
                plan,
                plan.size > 0,
                1.0,
            )
        call = launch.call_args_list[0]
        tiles, outputs = call.args[-2], call.kwargs["out_type"]
        stored = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in outputs) // heads.kv
        return tiles.lo, tiles.hi, stored

    lo, hi, stored = jax.device_get(jax.jit(launched)(page_table(batch)[1]))
    keys = tuning.blocks(kernel, H100, heads.dim, narrow=False).keys
    fetched = ((hi - 1) // keys - lo // keys + 1) * keys
    return np.repeat(fetched[lo < hi], heads.kv).astype(np.int64), int(stored)


def _zeros(*_: Any, out_type: Any, **__: Any) -> list[Array]:
    return [jnp.zeros(x.shape, x.dtype) for x in out_type]


def shapes(heads: Heads, batch: Batch, compressed: bool) -> Case:
    """The shapes of one layer's operands. If ``compressed``, its pools hold other layers too."""

    def drawn() -> Case:
        case = draw(heads, batch)
        if not compressed:
            return case
        q, *pools = case.layers[0]
        k_pool, v_pool = (jnp.concatenate([pool] * _LAYERS) for pool in pools)
        rows = case.rows._replace(layer=Layer(jnp.int32(0), _LAYERS))
        return Case([(q, k_pool, v_pool)], case.table, rows)

    return jax.eval_shape(drawn)


def attention_cost(kernel: str, heads: Heads, compressed: bool) -> Cost:
    batch, dim = FULL.decode if kernel == "decode" else FULL.prefill, heads.dim
    mode: Mode = "decode" if kernel == "decode" else "mixed"

    def run(case: Case, edits: dict[str, Any]) -> tuple[Array, Array]:
        operands = *case.layers[0], case.rows
        out, _, refused = attention(*operands, scale=0.1, mode=mode, **edits, backend="pallas")
        return out, refused

    by_head: Any = jax.ShapeDtypeStruct((batch.seqs, heads.kv), jnp.int32)
    edits = {"vacant": by_head, "packed": Packed(by_head, by_head)} if compressed else {}
    build = offline.compile_for(90, run, shapes(heads, batch, compressed), edits)
    keys, stored = pieces(kernel, heads, batch)
    if kernel == "decode":
        lines, read = 16, heads.q // heads.kv  # The tile is multiplied whole, used or not.
        merged = stored * len(keys) + batch.seqs * heads.q * (2 * dim + 4)
    else:
        lines = read = stored // (2 * dim + 4)  # It stores each line, and its LSE.
        merged = 0
    moved = int((4 * keys * dim + 2 * read * dim + stored).sum()) + merged
    flops = int(4 * lines * dim * keys.sum())
    return Cost(build, moved, least_bytes(heads, batch), flops, least_flops(heads, batch))


def prep_cost(heads: Heads, compressed: bool) -> Cost:
    layer = next(x for x in parse_config(GEMMA).layers if x.head_dim == heads.dim)
    assert layer.rope is not None
    tokens, pairs, has_v = FULL.prefill.new, len(layer.rope.frequencies), layer.window is not None

    def run(k_pool: Array, v_pool: Array, q: Array, kv: Any, rows: Rows, rope: Any, w: Any) -> Any:
        (k, v), norms = kv, Norms(w, w, v=True)
        return prep(q, k, v, k_pool, v_pool, rows, rope=rope, norms=norms, backend="pallas")

    case, spec = shapes(heads, FULL.prefill, compressed), jax.ShapeDtypeStruct
    q, *pools = case.layers[0]
    k, table = spec((tokens, heads.kv, heads.dim), q.dtype), spec((tokens, pairs), jnp.float32)
    rest = case.rows, RopeTable(table, table), spec((heads.dim,), jnp.float32)  # type: ignore[arg-type]
    build = offline.compile_for(90, run, *pools, q, (k, k if has_v else None), *rest, donate=(0, 1))
    moved = 2 * tokens * heads.dim * (2 * heads.q + (3 + has_v) * heads.kv)
    # The kernel reads cosines and sines for every pair of dims, even those that do not turn.
    return Cost(build, moved + 4 * tokens * heads.dim, moved + 8 * tokens * pairs)


def row(kernel: str, heads: Heads, compressed: bool) -> str:
    is_prep = kernel == "prep"
    cost = prep_cost(heads, compressed) if is_prep else attention_cost(kernel, heads, compressed)
    build, around = cost.build, xla_bytes(cost.build.hlo)
    shared_kib = f"{build.smem_bytes / 1024:.0f}"
    cells = [kernel, heads.dim, build.registers, shared_kib, build.spill_bytes]
    cells += [f"{x / 1e6:,.0f}" for x in (cost.bytes, around, cost.least_bytes)]
    cells += [f"{(cost.bytes + around) / cost.least_bytes:.2f}"]
    if cost.flops:
        cells += [f"{cost.flops / 1e9:,.1f}", f"{cost.flops / cost.least_flops:.2f}"]
    else:
        cells += ["none", ""]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--compressed", action="store_true", help="give a layer, vacant tokens and packed runs"
    )
    compressed = parser.parse_args().compressed
    columns = ["Kernel", "Head dim", "Registers", "Shared KiB", "Spilled bytes", "Kernel MB"]
    columns += ["XLA MB", "Least MB", "Bytes over least", "GFLOP", "FLOPs over least"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for kernel in ("prep", "decode", "prefill"):
        for heads in FULL.heads:
            print(row(kernel, heads, compressed), flush=True)


if __name__ == "__main__":
    main()
