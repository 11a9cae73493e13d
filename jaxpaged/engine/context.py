"""One sequence that the user steers."""

import os
import weakref
from typing import TYPE_CHECKING, Annotated, Any, Self

import jax
import numpy as np

from jaxpaged import validate
from jaxpaged.cache.paged import Resident
from jaxpaged.engine import saving, steering
from jaxpaged.engine.inputs import Tokens
from jaxpaged.engine.jobs import Call
from jaxpaged.engine.outputs import CompletionOutput
from jaxpaged.engine.picture import engine_picture
from jaxpaged.engine.store import Seq
from jaxpaged.params import SamplingParams
from jaxpaged.sharding import to_host
from jaxpaged.viz.figure import plot
from jaxpaged.viz.svg import to_svg

if TYPE_CHECKING:
    from jaxpaged.engine.llm import LLM


class Context:
    """Tokens and their KV, from ``llm.context``. Whatever is done to it, it equals a fresh run."""

    def __init__(self, llm: "LLM", seq: Seq) -> None:
        self._llm, self._engine, self._held = llm, llm._engine, seq
        self._release = weakref.finalize(self, self._engine.abandoned.append, seq)

    @property
    def _seq(self) -> Seq:
        if not self._release.alive:
            raise ValueError("this context is closed: fork it first if you need it again")
        return self._held

    @property
    def token_ids(self) -> list[int]:
        return list(self._seq.tokens)

    def __len__(self) -> int:
        return len(self._seq.tokens)

    @property
    def logits(self) -> Annotated[np.ndarray, "vocab"]:
        """The float32 logits for the next token."""
        with self._engine.turn():
            if not len(self):
                raise ValueError("an empty context has no logits: extend it first")
            steering.refresh(self._engine, [self._seq], hidden=True)
            return self._engine.runner.logits(np.array([self._seq.hidden]))[0]

    @property
    def pages(self) -> dict[str, int]:
        """Resident pages by group, shared ones included."""
        with self._engine.turn():
            steering.refresh(self._engine, [self._seq])
            held, slot = self._engine.runner.ledger.held, self._seq.slot
            groups = self._engine.runner.sizes.num_pages
            return {group: 0 if slot is None else int(held[group][slot]) for group in groups}

    def extend(
        self, tokens: Tokens, all_logits: bool = False
    ) -> Annotated[np.ndarray, "vocab | tokens vocab"]:
        """Appends text or ids. With ``all_logits``, row ``i`` follows ``tokens[i]``."""
        return self._llm.extend([self], [tokens], all_logits)[0]

    def generate(self, params: SamplingParams | None = None) -> CompletionOutput:
        """Samples one reply and appends it."""
        if isinstance(params, SamplingParams) and params.n != 1:
            raise ValueError("a context takes one reply: use llm.generate(context, params) for n")
        with self._engine.turn():
            prompt = self._llm._inputs.request(Call(), "the context", self._seq, params, keep=True)
            steering.append_reply(self._engine, prompt)
            return prompt.replies[0].output()

    def fork(self) -> "Context":
        """An independent context that shares every page, copy on write."""
        engine = self._engine
        with engine.turn():
            steering.refresh(engine, [source := self._seq])
            with steering.opening(engine) as seq, engine.atomic():
                seq.tokens, seq.hidden = list(source.tokens), source.hidden
                if source.length:
                    engine.store.seat(seq, source, source.length)
                    engine.store.offer(seq)
                return Context(self._llm, seq)

    def rewind(self, length: int) -> None:
        """Goes back to the first ``length`` tokens, and recomputes them if pages were released."""
        with self._engine.turn():
            length = validate.integer("the length to rewind to", length, least=0, most=len(self))
            if length < len(self):
                steering.rewind(self._engine, self._seq, length)

    def read(self, layer: int) -> Resident:
        """That layer's resident keys and values, with their absolute positions."""
        with self._engine.turn():
            steering.refresh(self._engine, [seq := self._seq])
            padded = jax.tree.map(to_host, self._engine.runner.kv.read(seq.slot or 0, layer))
            filled = (padded.positions >= 0) & (seq.slot is not None)
            return Resident(*(x[filled] for x in padded))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder for ``llm.restore``. An earlier save there is replaced atomically."""
        with self._engine.turn():
            steering.refresh(self._engine, [self._seq])
            saving.save(self._engine.runner, self._seq, path)

    def plot(self, ax: Any = None) -> Any:
        """Draws its pages with matplotlib, and returns the axes."""
        return plot(engine_picture(self._engine, self._llm.tokenizer, self._seq), ax)

    def close(self) -> None:
        """Frees its pages, as do ``with`` and garbage collection."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("a Context cannot be copied or pickled: use its fork() or save()")

    def _repr_html_(self) -> str | None:
        if self._engine.closed or not self._release.alive:
            return None
        return to_svg(engine_picture(self._engine, self._llm.tokenizer, self._seq))

    def __repr__(self) -> str:
        return f"Context({len(self):,} tokens)" if self._release.alive else "Context(closed)"
