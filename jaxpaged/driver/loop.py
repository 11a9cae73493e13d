"""One loop drives the engine for every caller.

Whoever waits drives it, unless another thread is doing so already. So a caller who is alone runs
its own steps, and callers who are not share them. Only ``submit`` needs a thread of ours.
"""

import atexit
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError

import jax
from jax.stages import Lowered

from jaxpaged import activity
from jaxpaged.activity import Task
from jaxpaged.device.forks import check_not_forked
from jaxpaged.driver.calls import Call, FutureCall, StreamCall
from jaxpaged.driver.compiler import Compiler
from jaxpaged.driver.dispatcher import Dispatcher
from jaxpaged.driver.fair_lock import FairLock
from jaxpaged.engine import Engine, Sequence
from jaxpaged.interrupts import deferred_interrupt
from jaxpaged.progress import Progress

_POLL = 0.1  # Seconds between two looks for a Ctrl-C that is being held back.
_CLOSED = "this LLM is closed: create another"


class Loop:
    """Lets many threads share one engine."""

    def __init__(self, engine: Engine, progress: Progress) -> None:
        self.compiler = Compiler()
        self.closed = False
        self._engine, self._progress = engine, progress
        self._dispatcher = Dispatcher(engine)
        self._lock = FairLock()  # Over the engine and the dispatcher.
        self._admission_blocks = 0  # While there are any, new calls stay out of the engine.
        self._changed = threading.Condition()  # Over the rest.
        self._driver: threading.Thread | None = None
        self._futures: dict[Future, FutureCall] = {}
        self._is_exiting = False
        self._background: threading.Thread | None = None

    def start(self, call: Call) -> None:
        """Queues a call, which joins the next step, whoever drives that."""
        check_not_forked()
        if self.closed:
            raise ValueError(_CLOSED)
        self._dispatcher.arrivals.append(call)

    @property
    def drop(self) -> Callable[[Call | Sequence], None]:
        """A function that aborts a call or closes a context soon. A finalizer may call it."""
        return self._dispatcher.dropped.append

    @contextlib.contextmanager
    def running(self, call: Call) -> Iterator[None]:
        """Waits for the call, and aborts it if it or the block fails."""
        try:
            self.start(call)
            self.wait(lambda: call.done, call.task)
            if call.error is not None:
                raise call.error
            yield
        except BaseException:
            if call.error is None:  # Else it is gone, and the queue would keep its traceback alive.
                self.drop(call)
            raise

    def commit(self, call: Call) -> list[list[Sequence]]:
        """Applies a finished call's edits, and returns its new contexts. Call it in ``paused``."""
        return self._dispatcher.commit(call)

    def wait(self, until: Callable[[], bool], task: Task) -> None:
        """Drives the engine, or waits for the thread that does, until ``until()`` is true."""
        self.check_may_wait()
        with self._progress.showing(), activity.working_on(task), self.compiler.counting():
            if self._dispatcher.is_multi_host:
                with self.paused():  # So that the hosts agree on what has been dropped.
                    pass
            while not until():
                with deferred_interrupt() as interrupted:
                    self._drive_or_follow(lambda: until() or interrupted())

    def check_may_wait(self) -> None:
        check_not_forked()
        if self._driver is threading.current_thread():
            raise RuntimeError("a callback cannot wait for the LLM that calls it: use submit")

    @contextlib.contextmanager
    def paused(self) -> Iterator[Engine]:
        """Gives this thread the engine, between two steps."""
        check_not_forked()
        with deferred_interrupt(), self.compiler.counting(), self._lock:
            if self.closed:
                raise ValueError(_CLOSED)
            try:
                self._dispatcher.free_dropped()
                if not self._admission_blocks:
                    self._dispatcher.admit()
                yield self._engine
            except BaseException:
                self._engine.recover()
                raise

    @contextlib.contextmanager
    def idle(self) -> Iterator[Engine]:
        """Does what ``paused`` does, once all calls under way have ended, apart from streams."""
        self.check_may_wait()
        holding = False
        try:
            with self.paused():
                self._admission_blocks, holding = self._admission_blocks + 1, True
                calls = [x for x in self._dispatcher.calls if not isinstance(x, StreamCall)]
            self.wait(lambda: all(call.done for call in calls), Task("generating"))
            with self.paused() as engine:
                yield engine
        finally:
            with deferred_interrupt(), self._lock:
                self._admission_blocks -= holding
            with self._changed:
                self._changed.notify_all()

    def fail_streams(self, error: Exception) -> None:
        """Makes each stream raise ``error`` when it is next read. Call it in ``idle``."""
        for call in list(self._dispatcher.calls):
            if isinstance(call, StreamCall):
                self._dispatcher.fail(call, error)

    def work_through(self, work: Iterator[Lowered | None]) -> None:
        """Advances ``work`` between steps, and compiles what it yields."""
        with self._progress.showing(), activity.doing("compiling"), self.compiler.counting():
            while True:
                with self.paused():
                    try:
                        program = next(work)
                    except StopIteration:
                        return
                if program is not None:
                    self.compiler.start(program)
                while self.compiler.is_busy_after(_POLL):
                    pass

    def submit(self, call: FutureCall) -> None:
        check_not_forked()
        if self._dispatcher.is_multi_host:
            raise ValueError(
                "on several hosts, each must take a request at the same step, which submit cannot "
                "promise: use generate"
            )
        with deferred_interrupt(), self._changed:
            if self._is_exiting:
                raise RuntimeError("cannot submit a request while the interpreter exits")
            self.start(call)
            self._futures[call.future] = call
            # A future keeps its callbacks for good, and must not keep the pools and the weights.
            call.future.add_done_callback(functools.partial(Loop._settle, weakref.ref(self)))
            if self._background is None:
                self._background = threading.Thread(
                    target=self._serve, name="jaxpaged", daemon=True
                )
                self._background.start()
                _with_background.add(self)
                _threads.add(self._background)

    def close(self) -> None:
        """Cancels the futures, lets calls that have a waiting thread finish, and fails the rest."""
        self.check_may_wait()
        self._cancel_futures()
        if self.closed:
            return
        with self.idle() as engine:
            self.fail_streams(ValueError(_CLOSED))
            self.closed = True
            engine.sleep()
        self._cancel_futures()

    def stop_background(self) -> None:
        """Cancels the futures for good, even if their callbacks would submit more."""
        with self._changed:
            self._is_exiting = True
        self._cancel_futures()

    def _outstanding(self) -> list[Future]:
        with self._changed:
            return list(self._futures)

    def _cancel_futures(self) -> None:
        for future in self._outstanding():
            future.cancel()

    @staticmethod
    def _settle(reference: "weakref.ref[Loop]", future: Future) -> None:
        if future.cancelled():
            future.set_running_or_notify_cancel()  # Which `as_completed` waits for.
        if (loop := reference()) is None:
            return
        with loop._changed:
            call = loop._futures.pop(future)
            if future.cancelled() or future.exception() is not None:
                loop.drop(call)
            loop._changed.notify_all()

    def _serve(self) -> None:
        """Drives the engine in the background while there are futures. It shows no progress."""

        def is_done() -> bool:
            return self._is_exiting or not self._futures

        while True:
            with self._changed:
                if is_done():
                    self._background = None
                    return
            try:
                with self.compiler.counting():
                    self._drive_or_follow(is_done)
            except BaseException as error:  # No caller would hear of it, and futures would hang.
                for future in self._outstanding():
                    with contextlib.suppress(InvalidStateError):
                        future.set_exception(error)

    def _drive_or_follow(self, until: Callable[[], bool]) -> None:
        with self._changed:
            while self._driver is not None and not until():
                self._changed.wait(_POLL)
            if self._driver is not None:
                return
            self._driver = threading.current_thread()
        try:
            with jax.enable_x64(False):  # Each thread has its own setting, and steps are shared.
                while not until():
                    if not self.compiler.is_busy_after(_POLL):
                        self._advance()
        finally:
            with self._changed:
                self._driver = None
                self._changed.notify_all()

    def _advance(self) -> None:
        engine, dispatcher = self._engine, self._dispatcher
        with self._lock:
            if not dispatcher.is_multi_host:
                dispatcher.free_dropped()
            while self.closed and dispatcher.arrivals:
                dispatcher.fail(dispatcher.arrivals.popleft(), ValueError(_CLOSED))
            if not self._admission_blocks:
                dispatcher.admit()
            if worked := engine.has_work:
                dispatcher.step()
            program, engine.uncompiled = engine.uncompiled, None
            to_notify, dispatcher.to_notify = dispatcher.to_notify, {}
        for call in to_notify:
            call.notify()
        if any(call.should_wake for call in to_notify):
            with self._changed:
                self._changed.notify_all()
        elif not worked:  # The calls that are waited for are being held out.
            with self._changed:
                self._changed.wait(_POLL)
        if program is not None:
            self.compiler.start(program)


_with_background: weakref.WeakSet[Loop] = weakref.WeakSet()
# A thread may outlive its loop: as the last to hold that, it is still freeing the loop's arrays.
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # A child has none of those threads, and may find a lock held.
    os.register_at_fork(after_in_child=_with_background.clear)


@atexit.register
def _stop_background_threads() -> None:
    """Ends our threads, since the interpreter must not exit while one is inside XLA."""
    for loop in list(_with_background):
        loop.stop_background()
    for thread in list(_threads):
        thread.join()
