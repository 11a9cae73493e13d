"""Every choice that depends on the machine, as one record."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

import jax

from pallas_kernels.operands import Backend
from pallas_kernels.target import MIN_SM, nvidia_sm

MEMORY_SHARE_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
_DEPRECATED_SHARE_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX still reads it.
DEFAULT_MEMORY_SHARE = 0.75  # JAX's own default.
_AMD_WITHOUT_BFLOAT16 = ("gfx900", "gfx906", "gfx10")  # Before the MI100 and RDNA 3.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    """The defaults and step sizes for one kind of device."""

    platform: str
    backend: Backend  # What "auto" tries.
    dtype: str
    max_seqs: int
    chunk_size: int

    smallest_step: int  # In tokens. A smaller step would be no quicker.
    weight_bound_rows: int  # Up to so many, a decode step is about as long as reading the weights.
    deterministic_step: int  # The tokens of every step under deterministic=True.
    deterministic_head: int  # The rows of logits in each such step.
    caches_collectives: bool  # Whether hosts can safely run programs from JAX's compilation cache.

    # The share of free memory that the default pools take: for a batch, at most for the sake of
    # one long sequence, and at most for a `max_len` that was asked for.
    batch_pool_share: float
    long_pool_share: float
    asked_pool_share: float
    pools_per_weight_byte: int | None  # Caps the pools at this multiple of the weights.

    memory_share: float | None  # Of the device's memory, which JAX may use.
    free_bytes: int | None = None  # On each device, of a machine that is only described.


CPU = Machine(
    platform="cpu",
    backend="native",
    dtype="float32",
    max_seqs=64,
    chunk_size=512,
    smallest_step=32,
    weight_bound_rows=8,
    deterministic_step=32,
    deterministic_head=8,
    caches_collectives=False,
    # Other programs share the memory, and filling it with zeros takes about a second a gigabyte.
    batch_pool_share=0.25,
    long_pool_share=0.25,
    asked_pool_share=0.25,
    pools_per_weight_byte=2,
    memory_share=None,
)

GPU = Machine(
    platform="gpu",
    backend="pallas",
    dtype="bfloat16",
    max_seqs=256,
    chunk_size=2048,
    smallest_step=128,
    weight_bound_rows=128,
    deterministic_step=256,
    deterministic_head=64,
    caches_collectives=True,
    # What is left is for training, or for a second model.
    batch_pool_share=0.25,
    long_pool_share=0.5,
    asked_pool_share=0.9,
    pools_per_weight_byte=None,
    memory_share=DEFAULT_MEMORY_SHARE,
)

_assumed: list[Machine] = []


def current() -> Machine:
    if _assumed:
        return _assumed[-1]
    record = for_platform(jax.default_backend())
    return _for_card(record, jax.local_devices()[0]) if record.platform == "gpu" else record


@functools.cache
def for_platform(platform: str) -> Machine:
    if platform == "cpu":
        return CPU
    if platform == "gpu":
        share = os.environ.get(memory_share_variable())
        return dataclasses.replace(GPU, memory_share=float(share or DEFAULT_MEMORY_SHARE))
    return dataclasses.replace(GPU, platform=platform, backend="xla", memory_share=None)


def _for_card(record: Machine, device: Any) -> Machine:
    """Gives an old card XLA and float32, since models trained in bfloat16 overflow float16."""
    if (sm := nvidia_sm(device)) is not None and sm >= MIN_SM:
        return record
    is_old = sm or getattr(device, "compute_capability", "").startswith(_AMD_WITHOUT_BFLOAT16)
    return dataclasses.replace(record, backend="xla", dtype="float32" if is_old else record.dtype)


def memory_share_variable() -> str:
    """Returns the name of the environment variable that sets JAX's share of a GPU here."""
    is_deprecated = os.environ.get(_DEPRECATED_SHARE_VARIABLE)
    return _DEPRECATED_SHARE_VARIABLE if is_deprecated else MEMORY_SHARE_VARIABLE


def card(memory: int, share: float = DEFAULT_MEMORY_SHARE, in_use: int = 0) -> Machine:
    """Describes a GPU of ``memory`` bytes, of which JAX may take ``share`` and has ``in_use``."""
    return dataclasses.replace(GPU, memory_share=share, free_bytes=int(memory * share) - in_use)


@contextlib.contextmanager
def assume(machine: Machine) -> Iterator[None]:
    """Makes ``current()`` return ``machine`` within the block, in every thread."""
    _assumed.append(machine)
    try:
        yield
    finally:
        _assumed.pop()
