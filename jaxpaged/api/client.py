"""Runs requests and holds contexts open, for both ``LLM`` and ``Context``."""

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator

import jax

from jaxpaged import validate
from jaxpaged.api.inputs import Inputs, check_follows_past, replacing
from jaxpaged.api.output_processor import OutputProcessor
from jaxpaged.api.saving.context_files import ContextFiles
from jaxpaged.cache.past.paged import PagedPast, encode_past
from jaxpaged.cache.past.value import Past, checked_past
from jaxpaged.cache.protocols import Method
from jaxpaged.driver.calls import Call
from jaxpaged.driver.loop import Loop
from jaxpaged.engine import Edit, Engine, Outcome, Request, Scoring, Sequence, SharedScore


class Handle:
    """Keeps one of the engine's contexts open until it is closed or collected."""

    def __init__(self, loop: Loop, sequence: Sequence) -> None:
        self.lock = threading.RLock()  # Calls that edit one context take turns.
        self.close = weakref.finalize(self, loop.drop, sequence)
        self._sequence = sequence

    @property
    def is_open(self) -> bool:
        return self.close.alive

    @property
    def sequence(self) -> Sequence:
        if not self.is_open:
            raise ValueError("this context is closed: fork it first if you need it again")
        return self._sequence


class Client:
    """The loop, the checks of inputs and the saved files of one ``LLM``."""

    def __init__(self, loop: Loop, inputs: Inputs, files: ContextFiles) -> None:
        self.loop, self.inputs, self.files = loop, inputs, files

    def run(self, requests: Iterable[Request]) -> list[tuple[OutputProcessor, list[Handle]]]:
        """Runs requests as one call, and returns each one's results and new contexts."""
        return self.collect([OutputProcessor(x, self.inputs.text.tokenizer) for x in requests])

    def collect(
        self, processors: list[OutputProcessor]
    ) -> list[tuple[OutputProcessor, list[Handle]]]:
        """Does what ``run`` does, for requests that have their processors already."""
        with self.loop.running(call := Call(processors)):
            if all(request.outcome is Outcome.CACHE for request in call.requests):
                return [(processor, []) for processor in processors]
            with self.loop.paused():
                opened = [[Handle(self.loop, x) for x in new] for new in self.loop.commit(call)]
        return list(zip(processors, opened, strict=True))

    @contextlib.contextmanager
    def editing(self, handles: Iterable[Handle]) -> Iterator[None]:
        """Locks these contexts against other calls that would change them."""
        self.loop.check_may_wait()
        with contextlib.ExitStack() as stack:
            for handle in sorted(handles, key=id):  # In one order, so that none can deadlock.
                stack.enter_context(handle.lock)
            yield

    def refresh(self, handles: Iterable[Handle], to_draw: bool = False) -> None:
        """Recomputes the contexts that have lost their pages or, with ``to_draw``, their logits."""
        if not (stale := [x for x in dict.fromkeys(handles) if _is_stale(x.sequence, to_draw)]):
            return
        with self.editing(stale):
            contexts = [x.sequence for x in stale if _is_stale(x.sequence, to_draw)]
            self.run(replacing(x, x.token_ids) for x in contexts)

    def page_past(self, past: Past) -> PagedPast | None:
        """Checks a user's past, and returns the engine's copy of it, or None for an empty one."""
        memory = self.inputs.sizes.memory
        past = checked_past(past, memory.spec)
        if validate.is_traced(past):
            raise TypeError("an LLM cannot take a traced past: under jit or grad, use jp.forward")
        if not past.length:
            if any(x.any() for x in jax.tree.leaves(past.states)):
                raise ValueError("past.length is 0, so its states must be zeros: give it a length")
            return None
        stored = encode_past(past, memory.pool_format)
        with self.loop.paused() as engine:
            return engine.contexts.page_past(past, stored)

    def edit(self, handle: Handle, method: Method, shared: SharedScore | None = None) -> None:
        """Makes a method's edits now. ``shared`` holds its first step's score of these tokens."""
        with self.editing([handle]):
            check_follows_past(handle.sequence)
            with self.loop.paused() as engine:
                edits = engine.edits(handle.sequence.token_ids, handle.sequence.history, method)
            if handle.sequence.token_ids:
                with self.observed(handle, edits) as (engine, context):
                    engine.edit(context, edits, shared)

    @contextlib.contextmanager
    def observed(
        self, handle: Handle, uses: list[Edit] | list[Scoring]
    ) -> Iterator[tuple[Engine, Sequence]]:
        """Does what ``computed`` does, after running again the tokens that these must see."""
        while True:
            with self.computed(handle, to_draw=True) as (engine, context):
                if not (missing := engine.unobserved(context, uses)):
                    yield engine, context
                    return
            self.run([replacing(context, context.token_ids, observes=missing)])

    @contextlib.contextmanager
    def computed(self, handle: Handle, to_draw: bool = False) -> Iterator[tuple[Engine, Sequence]]:
        """Pauses the engine at a moment when this context needs no recomputing."""
        while True:
            with self.loop.paused() as engine:
                if not _is_stale(handle.sequence, to_draw):
                    yield engine, handle.sequence
                    return
            self.refresh([handle], to_draw)


def _is_stale(context: Sequence, to_draw: bool) -> bool:
    return not context.can_draw if to_draw and not context.is_empty else not context.is_computed
