"""Lowers and compiles the kernels, or a whole step that calls them, with no GPU.

Compiling needs the ``cubin`` extra. Run with ``JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1``.
"""

import contextlib
import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax._src import config as jax_config
from jax.experimental import topologies

# Importing Mosaic sets an environment variable, which must outlive `compile_for`'s own.
from jax.experimental.pallas import mosaic_gpu  # noqa: F401

from experiments.tools.schedule import Schedule, read_schedule
from pallas_kernels.target import Target, assume

_CORES = {80: 108, 86: 84, 89: 128, 90: 132, 100: 148, 120: 170}  # Of a typical card.

_TARGET = """
platform_name: "CUDA"
device_description_str: "offline sm_{sm}"
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} }}
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {smem} shared_memory_per_core: {smem}
  core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.5 l2_cache_size: 41943040
  memory_bandwidth: 2000000000000 device_memory_size: 80000000000
}}
"""


def _card(sm: int) -> Target:
    if sm not in _CORES:
        raise ValueError(f"cannot build for sm_{sm}; choose one of {list(_CORES)}")
    return Target(sm, _CORES[sm])


def targeting(sm: int) -> contextlib.AbstractContextManager[Any]:
    """Within this, ``backend="pallas"`` and its guards see that card. Nothing can run on it."""
    return assume(_card(sm))


def lower(fn: Callable[..., Any], *args: Any) -> str:
    """Lowers for sm_90 with plain ``jax``, which catches errors of layout and of size."""
    with targeting(90):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@dataclasses.dataclass(frozen=True)
class Build:
    """Resource use: the maximum over the Mosaic kernels in one function."""

    registers: int
    spill_bytes: int
    smem_bytes: int  # Scratch only; each barrier adds 8 bytes.
    aliased_bytes: int  # Donated inputs whose buffers the outputs reuse.
    temp_bytes: int
    hlo: str  # Optimised HLO.
    log: str  # What ptxas said, performance warnings included.
    schedule: Schedule


@contextlib.contextmanager
def _capture_stdout(into: list[str]) -> Iterator[None]:
    """Captures file descriptor 1, which the compiler writes to directly."""
    sys.stdout.flush()
    saved = os.dup(1)
    with tempfile.TemporaryFile("w+") as file, contextlib.redirect_stdout(file):
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            file.flush()
            os.dup2(saved, 1)
            os.close(saved)
            file.seek(0)
            into.append(file.read())


def _read(folder: str, *endings: str) -> str:
    """The program's dump with the first of these endings that XLA wrote."""
    for ending in endings:
        for path in Path(folder).glob(f"*jit__lambda*.{ending}"):
            return path.read_text()
    raise RuntimeError(f"XLA dumped no {endings[0]}")


def compile_for(
    sm: int,
    fn: Callable[..., Any],
    *args: Any,
    donate: Sequence[int] = (),
    options: Mapping[str, Any] | None = None,
) -> Build:
    """Compiles ``fn`` to a cubin for ``sm``. Only shapes and dtypes are read.

    Inside ``fn``, ``backend="pallas"`` builds for that card. ``options`` are XLA's.
    A process can target one architecture and measure a given kernel once.
    """
    card = _card(sm)
    target = _TARGET.format(
        sm=sm, major=sm // 10, minor=sm % 10, smem=card.smem_bytes, cores=card.cores
    )
    device = topologies.get_topology_desc(
        f"sm_{sm}", "cuda", target_config=target, topology="1x1x1"
    ).devices[0]
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("gpu",)), jax.P())
    specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    dumps = {"MOSAIC_GPU_DUMP_PTXAS": "1", "MOSAIC_GPU_DUMP_RESOURCES": "1"}
    output: list[str] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, dumps),
        _capture_stdout(output),
        jax.default_device(device),
        targeting(sm),
        jax_config.enable_compilation_cache(False),  # A cached kernel prints no report.
    ):
        jitted = jax.jit(lambda *a: fn(*a), donate_argnums=tuple(donate))
        compiled = jitted.lower(*specs).compile({**(options or {}), "xla_dump_to": folder})
        thunks = _read(folder, "thunk_sequence_after_thunk_passes.txt", "thunk_sequence.txt")
        metadata = _read(folder, "thunk_metadata.txt")
    (log,), hlo = output, compiled.as_text() or ""

    def largest(pattern: str) -> int:
        if not (found := re.findall(pattern, log)):
            raise RuntimeError("no compiler report: no Mosaic kernel, or a cached one")
        return max(map(int, found))

    if (built := largest(r"for 'sm_(\d+)")) != sm:
        raise RuntimeError(f"this process is bound to sm_{built}, not sm_{sm}")
    # With no device, JAX allows every card as much shared memory as an H100.
    if (smem := largest(r"smem_scratch_bytes=(\d+)")) >= card.smem_bytes:
        raise ValueError(f"{smem} bytes of SMEM do not fit sm_{sm}")
    memory = compiled.memory_analysis()
    assert memory is not None
    return Build(
        registers=largest(r"Used (\d+) registers"),
        spill_bytes=largest(r"(\d+) bytes spill stores"),
        smem_bytes=smem,
        aliased_bytes=memory.alias_size_in_bytes,
        temp_bytes=memory.temp_size_in_bytes,
        hlo=hlo,
        log=log,
        schedule=read_schedule(thunks, metadata, hlo),
    )
