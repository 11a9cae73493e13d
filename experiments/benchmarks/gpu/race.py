"""Checks contenders, times them in turn, and scores them against a yardstick."""

import dataclasses
import math
import statistics
from collections.abc import Callable

import jax
import numpy as np

from experiments.benchmarks.gpu.cases import Case
from experiments.benchmarks.gpu.checks import check, expected
from experiments.benchmarks.gpu.contenders import Contender, paged, peers
from experiments.benchmarks.gpu.profile import profile
from experiments.benchmarks.gpu.sizes import Sizes
from experiments.timing import Timer, compare, timed

OURS, YARDSTICK = "ours", "yardstick"
# A unit for quantised weights. Past 1, they save time over any matmul on 16-bit ones.
AS_IF_16_BITS = "of copy bandwidth, counting 16 bits a weight"


@dataclasses.dataclass
class Result:
    job: str
    unit: str
    target: float | None
    scores: dict[str, list[float]]  # In that unit, a round each.
    seconds: dict[str, list[float]]
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)  # With the reason.
    profile: dict[str, float] = dataclasses.field(default_factory=dict)  # Ours, in microseconds.

    @property
    def met(self) -> bool | None:
        if self.target is None or OURS not in self.scores:
            return None
        return statistics.median(self.scores[OURS]) >= self.target


def scores(seconds: dict[str, list[float]]) -> dict[str, list[float]]:
    """How many times as fast as the yardstick each contender was, in the same round."""
    others = {name: each for name, each in seconds.items() if name != YARDSTICK}
    return {name: np.divide(seconds[YARDSTICK], each).tolist() for name, each in others.items()}


def device_timer(launch: Callable[[], object], sizes: Sizes, scale: float) -> Timer:
    """A launch's seconds, times ``scale``. Many are queued, so that one wait is negligible."""
    count = 1

    def queue() -> None:
        for _ in range(count - 1):
            launch()
        jax.block_until_ready(launch())

    if sizes.round_seconds:
        queue()  # Compiles.
        count = math.ceil(sizes.round_seconds / timed(queue)())
    return lambda: timed(queue)() / count * scale


def checked(name: str, contender: Contender, case: Case, want: np.ndarray) -> Callable[[], object]:
    """Checks the very program that is then timed, and returns its launch."""
    operands = contender.operands(case)
    run = jax.jit(lambda x: contender.run(x)).lower(operands).compile()
    check(name, run(operands)[0], want)
    return lambda: run(operands)


def enter(name: str, contender: Contender, case: Case, want: np.ndarray, sizes: Sizes) -> Timer:
    """The timer gives one layer's seconds."""
    return device_timer(checked(name, contender, case, want), sizes, 1 / len(case.layers))


def reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def race(
    job: str,
    unit: str,
    target: float,
    case: Case,
    sizes: Sizes,
    yardstick: Timer | Contender,
    cascade: bool = False,
) -> Result:
    """A fault of ours stops the run. A peer's is recorded."""
    want, skipped = expected(case), {}
    if isinstance(yardstick, Contender):
        yardstick = enter(YARDSTICK, yardstick, case, want, sizes)
    ours = checked(f"{job}: {OURS}", paged(sizes.backend, cascade), case, want)
    timers = {
        YARDSTICK: yardstick,
        OURS: device_timer(ours, sizes, 1 / len(case.layers)),
        "our XLA": enter(f"{job}: our XLA", paged("xla", cascade), case, want, sizes),
    }
    for name, peer in peers(sizes.backend).items():
        try:
            timers[name] = enter(name, peer, case, want, sizes)
        except Exception as error:  # Compilers and drivers raise all sorts.
            skipped[name] = reason(error)
    seconds = compare(sizes.rounds, **timers)
    return Result(
        job, unit, target, scores(seconds), seconds, skipped, profile(ours, len(case.layers))
    )
