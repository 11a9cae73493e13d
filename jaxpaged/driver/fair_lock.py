"""A lock that threads get in the order in which they asked."""

import threading


class FairLock:
    """A queue of threads. With ``threading.Lock``, one that steps in a loop would keep it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[int] = []  # Of threads. The first holds the lock.

    def __enter__(self) -> None:
        me = threading.get_ident()
        with self._changed:
            if me in self._queue:
                raise RuntimeError("an LLM cannot be used from inside its own step")
            try:
                self._queue.append(me)
                self._changed.wait_for(lambda: self._queue[0] == me)
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._queue.remove(threading.get_ident())
            self._changed.notify_all()
