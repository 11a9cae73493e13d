"""How much memory there is, and sizes as people write them."""

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from jaxpaged.device import cgroups, machine
from jaxpaged.device.sharding import from_each_host

_HIGH_SHARE = 0.95  # Of a GPU's memory. Its driver and libraries need the rest.


def free_memory(mesh: Mesh | None) -> int:
    """Returns the bytes that every device of every host can still allocate, in whole MiB."""
    if (described := machine.current().free_bytes) is not None:
        return max(described, 0) >> 20 << 20
    local = jax.local_devices()[:1] if mesh is None else mesh.local_devices
    free = [
        stats["bytes_limit"] - stats["bytes_in_use"]
        if (stats := device.memory_stats())
        else host_memory() // len(local)
        for device in local
    ]
    return int(from_each_host(np.int32(min(free) >> 20), mesh).min()) << 20


def host_memory() -> int:
    """Returns the bytes that this process can still take, within any container's limit."""
    available, limited = psutil.virtual_memory().available, cgroups.memory()
    return min(available, limited.available) if limited else available


def container_limit() -> str | None:
    """Describes the container's memory limit, if that is less than the machine has."""
    if (limited := cgroups.memory()) is None or limited.limit >= psutil.virtual_memory().total:
        return None
    return f"container or job is limited to {format_bytes(limited.limit)}"


def memory_advice() -> str:
    """Returns advice to append to an error for lack of memory, which may be empty."""
    here = machine.current()
    if here.platform == "cpu" and (limit := container_limit()):
        return f". This {limit}"
    if (share := here.memory_share) is None:
        return ""
    variable = machine.memory_share_variable()
    if share < _HIGH_SHARE:
        setting = f"{machine.MEMORY_SHARE_VARIABLE}={_HIGH_SHARE}"
        if variable != machine.MEMORY_SHARE_VARIABLE:  # JAX does not start if both are set.
            setting += f", in place of {variable},"
        return f". JAX may use only {share:.0%} of the GPU: {setting} gives it more"
    return (
        f". {variable} already gives JAX {share:.0%} of the GPU, but kv_dtype='int8' "
        "or a mesh makes room"
    )


def format_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} bytes"
