"""Workers as Ray's actors. Ray places them, restarts any that dies, and repeats its work."""

import contextlib
import functools
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util import ActorPool

from jaxpaged import method_text
from jaxpaged.workers.cluster import layout
from jaxpaged.workers.own_code import SentSources, own_modules
from jaxpaged.workers.pool import Item, Result, State, WorkerLost, Workers

_RETRIES = 3  # Of an item whose worker died.


class _Actor:
    """Makes its state in its first call, since Ray gives up an actor whose constructor raises."""

    def __init__(self, make_state: bytes, sources: SentSources) -> None:
        sys.meta_path.append(sources)  # For what is pickled by name, or imported in a function.
        self._state = functools.cache(lambda: pickle.loads(make_state)())

    def call(self, function: Callable[..., Any], *items: Any) -> Any:
        return function(self._state(), *items)

    def call_numbered(self, number: int, function: Callable[..., Any], item: Any) -> Any:
        return number, self.call(function, item)


class Actors(Workers[State]):
    """Workers on the cluster that this process has joined."""

    def __init__(self, make_state: Callable[[], State], count: int | None, devices: int) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.count, options = layout(nodes, count, devices)
        lasting = {"max_restarts": -1, "max_task_retries": _RETRIES}
        actor = ray.remote(_Actor).options(**options, **lasting)
        modules = own_modules(method_text.named_modules)
        sent = _with_own_code(make_state, modules), SentSources(modules)
        self._actors: list[Any] = [actor.remote(*sent) for _ in range(self.count)]

    def agreed(self, function: Callable[[State], Result]) -> Result:
        with _plain_errors():
            first, *others = ray.get([actor.call.remote(function) for actor in self._actors])
        if differing := [x for x in others if x != first]:
            raise RuntimeError(
                f"Ray's workers do not have one model under one setting: one has {first}, and "
                f"another {differing[0]}"
            )
        return first

    def map(
        self, function: Callable[[State, Item], Result], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result | WorkerLost]]:
        pool, numbered = ActorPool(self._actors), enumerate(items)
        running: dict[int, tuple[Item, Any]] = {}  # With the future of each.

        def start(actor: Any, pair: tuple[int, Item]) -> Any:
            number, item = pair
            running[number] = item, actor.call_numbered.remote(number, function, item)
            return running[number][1]

        while True:
            for pair in numbered if pool.has_free() else ():
                pool.submit(start, pair)
                if not pool.has_free():
                    break
            if not pool.has_next():
                break
            with _plain_errors():
                try:
                    number, result = pool.get_next_unordered()
                except RayActorError:  # The pool does not say of which item.
                    number = next(n for n, (_, future) in running.items() if _is_lost(future))
                    result = WorkerLost(f"a Ray worker died on this {_RETRIES + 1} times")
            yield running.pop(number)[0], result
        if any(numbered):
            raise RuntimeError("every Ray worker has died: what they finished is kept")


def _is_lost(future: Any) -> bool:
    try:
        ray.get(future, timeout=0)
    except RayError as error:
        return isinstance(error, RayActorError)
    return False


def _with_own_code(value: Any, modules: list[ModuleType]) -> bytes:
    """Pickles a value with the user's own code and arrays as they are now, and not by name."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(value)
        except (TypeError, pickle.PicklingError) as error:
            names = ", ".join(module.__name__ for module in modules)
            raise ValueError(
                f"cannot send {names} to Ray's workers ({error}): make such an object inside the "
                "function that uses it, or install the module on every node"
            ) from None


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Raises a worker's error as one process would, without Ray's traceback in its message."""
    try:
        yield
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise RuntimeError(f"Ray failed: {error}") from None
