"""What happens to open contexts. Each function runs inside the engine's turn."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from jaxpaged.engine.core import Engine
from jaxpaged.engine.jobs import Call, Job, Prompt, Read
from jaxpaged.engine.store import Seq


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
    lacking = [seq for seq in dict.fromkeys(seqs) if seq.pending or (hidden and seq.hidden is None)]
    if lacking:
        with _editing(engine, lacking) as call:
            with engine.atomic():
                for seq in lacking:
                    engine.store.cut(seq, len(seq.tokens) - 1)
            _run(engine, [Job(call=call, seq=seq, in_place=True) for seq in lacking])


def extend(engine: Engine, appends: dict[Seq, list[int]], all_logits: bool) -> list[np.ndarray]:
    def logits(states: np.ndarray, _: int) -> np.ndarray:
        return engine.runner.logits(states)

    with _editing(engine, list(appends)) as call:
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


def append_reply(engine: Engine, prompt: Prompt) -> None:
    refresh(engine, [prompt.seq], hidden=True)
    with _editing(engine, [prompt.seq]) as prompt.call:
        prompt.appends = True
        _run(engine, [prompt])


def rewind(engine: Engine, seq: Seq, length: int) -> None:
    with _editing(engine, [seq]) as call:
        with engine.atomic():
            engine.store.cut(seq, length)
            seq.tokens, seq.hidden = seq.tokens[:length], None
        _run(engine, [Job(call=call, seq=seq, in_place=True)])


def _run(engine: Engine, jobs: Sequence[Job]) -> None:
    engine.submit(jobs)
    engine.run(jobs[0].call)


@contextlib.contextmanager
def _editing(engine: Engine, seqs: list[Seq]) -> Iterator[Call]:
    """Lets the block lengthen or shorten these contexts. If it fails, they are as they were.

    A window that has moved on cannot be cut back, so each such context has a fork as its backup.
    If the scheduler has had to spend the backup, what is lost is recomputed on the next use.
    """
    store, backups, failed = engine.store, dict[Seq, Seq](), True
    before = [(seq, seq.tokens, seq.length, seq.hidden) for seq in seqs]
    try:
        with engine.call() as call:
            with engine.atomic():
                call.backups = backups
                for seq in seqs:
                    store.withdraw(seq)
                    if seq.length and engine.runner.sizes.needs.releases:
                        backups[seq] = Seq(seq.tokens)
                        store.seat(backups[seq], seq, seq.length)
                    seq.tokens = list(seq.tokens)
            yield call
        failed = False
    finally:
        with engine.atomic():
            for seq, tokens, length, hidden in before:
                backup = backups.get(seq, Seq([]))
                if failed:
                    store.cut(seq, 0 if backup.length else length)
                    if backup.length:
                        store.seat(seq, backup, length)
                    seq.tokens, seq.hidden = tokens, hidden if seq.length == length else None
                store.release(backup)
                store.offer(seq)
