"""How much memory there is, and sizes as people write them."""

import re

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from jaxpaged import validate
from jaxpaged.sharding import from_each_host

_UNITS = {"": 1} | {
    prefix + infix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for infix, base in (("", 1000), ("i", 1024))
}


def free_memory(mesh: Mesh | None) -> int:
    """The bytes that each device can still allocate, in whole MiB, as all hosts agree."""
    local = jax.local_devices()[:1] if mesh is None else mesh.local_devices
    free = [
        stats["bytes_limit"] - stats["bytes_in_use"]
        if (stats := device.memory_stats())
        else psutil.virtual_memory().available // len(local)
        for device in local
    ]
    return int(from_each_host(np.int32(min(free) >> 20), mesh).min()) << 20


def parse_bytes(size: int | str) -> int:
    if not isinstance(size, str):
        whole = isinstance(size, float) and size.is_integer()
        return validate.integer("kv_memory, in bytes,", int(size) if whole else size, most=2**62)
    match = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+)\s*([kmgt]i?)?b?", size.strip().lower())
    if match is None:
        raise ValueError(f"kv_memory is {size!r}: give bytes, or a size such as '2GiB' or '500MB'")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def format_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} bytes"
