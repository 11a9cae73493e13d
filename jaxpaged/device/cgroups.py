"""The memory and cores that Linux's control groups leave this process.

Containers, Slurm and systemd set their limits so, and the machine's own figures do not show them.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROCESS = Path("/proc/self")
THREAD_VARIABLES = ("PJRT_NPROC", "NPROC")  # XLA sizes its pools by the first that is set.

_NO_LIMIT = 2**62  # Version 1 writes a number above this where version 2 writes "max".


class Memory(NamedTuple):
    available: int
    limit: int


def memory() -> Memory | None:
    """Returns the tightest limit and what it leaves, or None. Cached files count as free."""
    return min((x for x in map(_memory_of, _groups("memory")) if x), default=None)


def cores() -> float | None:
    """Returns the lowest quota of processor time, in cores, or None."""
    return min((x for x in map(_cores_of, _groups("cpu")) if x), default=None)


def limit_threads() -> None:
    """Keeps XLA's threads, which the native kernels share, within the quota, unless it has started.

    XLA takes a thread for each core that it may run on. Under a quota those use up a period's time
    at once, and are then all stopped until the next.
    """
    if (quota := cores()) is None or any(os.environ.get(name) for name in THREAD_VARIABLES):
        return
    if (threads := math.ceil(quota)) < len(os.sched_getaffinity(0)):
        os.environ[THREAD_VARIABLES[0]] = str(threads)


def _memory_of(group: Path) -> Memory | None:
    stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    # Past memory.high a process is not killed, but it is slowed almost to a stop.
    limits = [_read(group / f"memory.{x}") for x in ("max", "high", "limit_in_bytes")]
    limits.append(stat.get("hierarchical_memory_limit", ""))  # It knows of groups out of our sight.
    limit = min((int(x) for x in limits if x.isdigit()), default=_NO_LIMIT)
    if limit >= _NO_LIMIT:
        return None
    used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
    kinds = ("active_file", "inactive_file", "slab_reclaimable")
    # Version 1 counts the groups below only in its totals.
    reclaimable = sum(int(stat.get(f"total_{x}", stat.get(x, 0))) for x in kinds)
    return Memory(max(limit - max(used - reclaimable, 0), 0), limit)


def _cores_of(group: Path) -> float | None:
    first_version = (_read(group / f"cpu.cfs_{x}_us") for x in ("quota", "period"))
    quota, period = _read(group / "cpu.max").split() or first_version
    return int(quota) / int(period) if quota.isdigit() else None


def _groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's groups and their ancestors, whose limits all hold."""
    paths = {}
    for line in _read(PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(PROCESS / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        kind, options = system.partition(" ")[0], system.rpartition(" ")[2]
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            root, folder = map(_unescaped, mount.split(" ")[3:5])
            # A container is shown only its own part of the tree, under whatever name.
            own = paths[kind].relative_to(root if paths[kind].is_relative_to(root) else paths[kind])
            yield from (Path(folder, x) for x in (own, *own.parents))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _read(path: Path) -> str:
    """Returns a file's text, or "" if this version or system has no such file."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
