"""Results that the caller reads as they come. The engine advances while the caller waits."""

import itertools
from collections.abc import Iterable, Iterator

from jaxpaged.activity import Task
from jaxpaged.api.output_processor import OutputProcessor
from jaxpaged.api.outputs import RequestOutput
from jaxpaged.driver.calls import Call, StreamCall
from jaxpaged.driver.loop import Loop


def text_pieces(loop: Loop, processor: OutputProcessor) -> Iterator[str]:
    """Starts a request, and returns an iterator over its reply's text."""

    def pieces() -> Iterator[str]:
        try:
            loop.start(call)
            yield ""
            while True:
                loop.wait(lambda: call.should_wake, call.task)
                if call.pieces:
                    yield "".join([call.pieces.popleft() for _ in range(len(call.pieces))])
                elif call.error is not None:
                    raise call.error
                else:
                    return
        finally:
            if not call.done:
                loop.drop(call)

    call, started = StreamCall(processor), pieces()
    next(started)  # So that a stream which is never read is still freed when it is collected.
    return started


def as_completed(
    loop: Loop, processors: Iterable[OutputProcessor], ahead: int
) -> Iterator[tuple[int, RequestOutput]]:
    """Yields outputs as they finish, even on Ctrl-C, with up to ``ahead`` under way."""
    numbered, tenant = enumerate(processors), object()
    calls: dict[Call, tuple[int, OutputProcessor]] = {}

    def finished() -> Iterator[tuple[int, RequestOutput]]:
        for call in [call for call in calls if call.done and call.error is None]:
            index, processor = calls.pop(call)
            yield index, processor.whole()

    try:
        while True:
            for index, processor in itertools.islice(numbered, ahead - len(calls)):
                processor.request.tenant = tenant
                calls[call := Call([processor])] = index, processor
                loop.start(call)
            if not calls:
                return
            try:
                loop.wait(lambda: any(call.done for call in calls), Task("generating"))
            except KeyboardInterrupt:
                yield from finished()
                raise
            yield from finished()
            for call in calls:
                if call.error is not None:
                    raise call.error
    finally:
        for call in calls:
            if not call.done:
                loop.drop(call)
