"""Deals requests to Ray's workers in batches, and passes on their results in order."""

import math
from collections.abc import Callable, Iterator

from jaxpaged import LLM, RequestOutput
from jaxpaged.cli import prompts
from jaxpaged.cli.prompts import Request
from jaxpaged.interrupts import deferred_interrupt
from jaxpaged.workers.pool import WorkerLost, Workers

_LARGEST_BATCH = 512  # Twice the rows of a GPU's step. An interruption loses a batch a worker.
_BATCHES_PER_WORKER = 4  # At least, so that they all finish at about the same time.

Answered = list[tuple[Request, RequestOutput]]


def run_in_order(
    workers: Workers[LLM],
    requests: Iterator[Request],
    count: int,
    write: Callable[[Request, RequestOutput], None],
    on_finish: Callable[[int], object],
) -> None:
    """Does what ``prompts.run_in_order`` does, for that ``count`` of requests."""
    size = min(math.ceil(count / workers.count / _BATCHES_PER_WORKER), _LARGEST_BATCH)
    unwritten: dict[int, Answered] = {}
    following = 0

    def write_batch(number: int) -> None:
        with deferred_interrupt():
            for request, result in unwritten.pop(number):
                write(request, result)

    try:
        numbered = enumerate(prompts.batches(requests, size))
        for (number, batch), results in workers.map(_answer, numbered):
            if isinstance(results, WorkerLost):
                raise RuntimeError(f"{batch[0].record.where} and the prompts after it: {results}")
            unwritten[number] = list(zip(batch, results, strict=True))
            on_finish(len(batch))
            while following in unwritten:
                write_batch(following)
                following += 1
    finally:
        for number in sorted(unwritten):
            write_batch(number)


def _answer(llm: LLM, numbered: tuple[int, list[Request]]) -> list[RequestOutput]:
    results: list[RequestOutput] = []
    prompts.run_in_order(llm, iter(numbered[1]), lambda _, x: results.append(x), lambda: None)
    return results
