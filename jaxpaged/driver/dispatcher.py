"""Carries calls into the engine, and its updates back to them."""

import collections
from concurrent.futures import CancelledError

import numpy as np

from jaxpaged.device.sharding import from_each_host
from jaxpaged.driver.calls import Call
from jaxpaged.engine import Engine, Outcome, Request, Sequence

_VOTES = 4096  # Hosts vote in blocks of this size, so that one program serves.


class Dispatcher:
    """Any thread or finalizer may add to its two queues. All else needs the engine's lock."""

    def __init__(self, engine: Engine) -> None:
        self.arrivals: collections.deque[Call] = collections.deque()
        self.dropped: collections.deque[Call | Sequence] = collections.deque()  # Or contexts.
        self.calls: dict[Call, None] = {}  # Those that have anything in the engine.
        self.to_notify: dict[Call, None] = {}  # Those that have yet to be notified.
        self._engine, self._mesh = engine, engine.sizes.memory.spec.mesh
        self._owners: dict[Request, Call] = {}
        self.is_multi_host = self._mesh is not None and self._mesh.is_multi_process

    def admit(self) -> None:
        while self.arrivals:
            call = self.arrivals.popleft()
            if not self.is_multi_host:  # What was dropped just before it came may hold its context.
                self.free_dropped()
            if call.done:
                continue
            try:
                self._engine.add(call.requests)
            except Exception as error:
                self.fail(call, error)
                self.to_notify[call] = None
            else:
                self.calls[call] = None
                self._owners |= dict.fromkeys(call.requests, call)

    def free_dropped(self) -> None:
        """Aborts dropped calls and closes dropped contexts. Several hosts must call it together."""
        dropped = [self.dropped.popleft() for _ in range(len(self.dropped))]
        for item in self._agree_on(dropped) if self.is_multi_host else dropped:
            if isinstance(item, Call):
                self.fail(item, CancelledError())
            else:
                self._engine.contexts.close(item)

    def step(self) -> None:
        for update in self._engine.step():
            if (call := self._owners.get(update.request)) is None:
                continue
            self.to_notify[call] = None
            if update.error is not None:
                self.fail(call, update.error)
                continue
            try:
                for sample in call.record(update):
                    self._engine.stop(update.request, sample)
            except Exception as error:  # Such as a tokenizer's.
                self.fail(call, error)
                continue
            if update.finished:
                call.count_finished(update.request)
            if call.done and all(x.outcome is Outcome.CACHE for x in call.requests):
                self._forget(call)

    def commit(self, call: Call) -> list[list[Sequence]]:
        """Applies a finished call's edits, and returns each request's new contexts."""
        self._forget(call)
        return [self._engine.commit(request) for request in call.requests]

    def fail(self, call: Call, error: BaseException) -> None:
        self._engine.abort(call.requests)
        self._forget(call)
        call.error = call.error or error

    def _forget(self, call: Call) -> None:
        self.calls.pop(call, None)
        for request in call.requests:
            self._owners.pop(request, None)

    def _agree_on(self, dropped: list[Call | Sequence]) -> list[Call | Sequence]:
        """Returns what every host has dropped, since hosts collect garbage at different times."""
        alive: list[Call | Sequence] = [*self._engine.contexts, *self.calls, *self.arrivals]
        ours, votes = set(dropped), np.zeros(_VOTES * (len(alive) // _VOTES + 1), bool)
        votes[: len(alive)] = [item in ours for item in alive]
        agreed = dict(zip(alive, from_each_host(votes, self._mesh).all(axis=0), strict=False))
        self.dropped.extend(item for item in alive if item in ours and not agreed[item])
        return [item for item in alive if agreed[item]]
