"""What happens to open contexts. Each function runs inside the engine's turn."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from jaxpaged.engine.core import Engine
from jaxpaged.engine.jobs import Job, Read
from jaxpaged.engine.store import Seq
from jaxpaged.errors import OutOfPages


@contextlib.contextmanager
def opening(engine: Engine) -> Iterator[Seq]:
    """A new, empty context, which is closed again if the block fails."""
    with engine.call() as call:
        engine.check_room(1)
        with engine.atomic():
            call.opened.append(seq := Seq([]))
            engine.store.open(seq)
        yield seq


def refresh(engine: Engine, seqs: Sequence[Seq], hidden: bool = False) -> None:
    """Computes whatever these contexts lack: KV and, if asked, the output after the last token."""
    with engine.call() as call:
        with engine.atomic():
            for seq in seqs:
                if hidden and seq.hidden is None and not seq.pending:
                    engine.store.cut(seq, seq.length - 1)
        lacking = dict.fromkeys(seq for seq in seqs if seq.pending)
        _run(engine, [Job(call=call, seq=seq, in_place=True) for seq in lacking])


def extend(engine: Engine, appends: dict[Seq, list[int]], all_logits: bool) -> list[np.ndarray]:
    """Appends to each context, or to none if that fails."""

    def logits(states: np.ndarray, _: int) -> np.ndarray:
        return engine.runner.logits(states)

    with _restoring(engine, list(appends)), engine.call() as call:
        jobs = [
            Read(call=call, seq=seq, in_place=True, first=len(seq.tokens), convert=logits)
            for seq in appends
        ]
        for seq, tokens in appends.items():
            seq.tokens, seq.hidden = seq.tokens + tokens, None
        if all_logits:
            _run(engine, jobs)
            return [np.concatenate(job.parts) for job in jobs]
        _run(engine, [Job(call=call, seq=seq, in_place=True) for seq in appends])
        return list(engine.runner.logits(np.array([seq.hidden for seq in appends])))


def rewind(engine: Engine, seq: Seq, length: int) -> None:
    with _restoring(engine, [seq]):
        with engine.atomic():
            engine.store.cut(seq, length)
            seq.tokens, seq.hidden = seq.tokens[:length], None
            engine.store.offer(seq)
        refresh(engine, [seq])


def _run(engine: Engine, jobs: Sequence[Job]) -> None:
    if jobs:
        engine.submit(jobs)
        engine.run(jobs[0].call)


@contextlib.contextmanager
def _restoring(engine: Engine, seqs: list[Seq]) -> Iterator[None]:
    """If the block fails, contexts that it lengthened or shortened get their tokens back."""
    before = [(seq, seq.tokens, seq.hidden) for seq in seqs]
    try:
        yield
    except BaseException as error:
        with engine.atomic():
            for seq, tokens, hidden in before:
                engine.store.cut(seq, len(tokens))
                seq.tokens, seq.hidden = tokens, None if seq.length < len(tokens) else hidden
                engine.store.offer(seq)
        # A window that has moved on cannot be cut back. After Ctrl-C, it waits for its next use.
        if isinstance(error, OutOfPages):
            with contextlib.suppress(OutOfPages):
                refresh(engine, seqs)
        raise
