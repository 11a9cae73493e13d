"""Which card the kernels are built for."""

from typing import Any, NamedTuple

import jax

MIN_SM = 80  # Ampere, which brought bfloat16 and asynchronous copies.


class Target(NamedTuple):
    sm: int  # Compute capability: 90 is an H100.
    cores: int  # Streaming multiprocessors.
    interpreted: bool = False
    one_warpgroup: bool = False
    blocks: tuple[int, int] | None = None  # Keys and stages to try, in place of the table's.

    @property
    def smem_bytes(self) -> int:
        """Shared memory that one block may use."""
        return {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(self.sm, 99) * 1024

    @property
    def large(self) -> bool:
        """Whether a block has more shared memory than the 99 KiB of a consumer card."""
        return self.smem_bytes > 99 * 1024

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """Returns how many such blocks fit in a core. CUDA keeps 1 KiB more for each."""
        return (self.smem_bytes + 1024) // (-(-shared_bytes // 128) * 128 + 1024)


# The interpreter models Hopper. Few cores keep its grids small, and still split long rows.
# Interpreted warpgroups wait for each other on XLA's CPU threads, and deadlock if those are few.
INTERPRETED = Target(sm=90, cores=1, interpreted=True, one_warpgroup=True)

# `with assume(Target(...))` overrides the card. Unlike a ContextVar, it is part of jit's cache key.
assume = jax.make_user_context(None)


def find_target(backend: str) -> Target | None:
    """Returns the assumed card, else the backend's own, or None if there is no NVIDIA GPU."""
    if assume.value is not None:
        return assume.value._replace(interpreted=backend == "interpret")
    if backend == "interpret":
        return INTERPRETED
    device = jax.local_devices()[0]
    return None if (sm := nvidia_sm(device)) is None else Target(sm, device.core_count)


def nvidia_sm(device: Any) -> int | None:
    """Returns the compute capability, or None for any other maker's device."""
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return None
    return int(device.compute_capability.replace(".", ""))


def why_unfit() -> str | None:
    """Returns why no install would make the kernels run on the accelerator that JAX is using."""
    device = jax.local_devices()[0]
    if device.platform == "cpu" or (sm := nvidia_sm(device) or 0) >= MIN_SM:
        return None
    found = f"{device.device_kind} (sm_{sm})" if sm else device.device_kind
    return f"needs an NVIDIA GPU of sm_{MIN_SM} or later, and JAX is using {found}"
