"""Where a job's time on the card goes, kernel by kernel."""

import collections
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import jax

IDLE, OTHER = "idle", "XLA's kernels"
_OURS = re.compile(r"paged_[a-z]+|streamed_matmul")


class Span(NamedTuple):
    start: float  # Microseconds.
    end: float
    kernel: str


def profile(job: Callable[[], object], repeats: int) -> dict[str, float]:
    """Microseconds for each of the ``repeats`` that the job makes. On a CPU it is empty."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(job())
        [path] = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
        spans = [
            Span(event.start_ns / 1e3, event.end_ns / 1e3, event.name)
            for plane in planes
            if "GPU" in plane.name
            for line in plane.lines
            if line.name.startswith("Stream")
            for event in line.events
        ]
    return {name: total / repeats for name, total in shares(spans).items()}


def shares(spans: Iterable[Span]) -> dict[str, float]:
    """Divides the time from the first start to the last end, largest share first.

    A kernel may start early and wait for the one before, so time in common goes to the earlier.
    """
    totals: dict[str, float] = collections.defaultdict(float)
    now = None
    for start, end, kernel in sorted(spans):
        now = start if now is None else now
        ours = _OURS.search(kernel)
        totals[IDLE] += max(start - now, 0)
        totals[ours[0] if ours else OTHER] += max(end - max(start, now), 0)
        now = max(now, end)
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
