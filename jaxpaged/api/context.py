"""One sequence that the user extends, forks and rewinds."""

import os
from typing import Annotated, Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxpaged import validate
from jaxpaged.api.client import Client, Handle
from jaxpaged.api.inputs import Tokens, check_follows_past, names, replacing
from jaxpaged.api.masks import KeptTokens, checked_mask, kept_tokens
from jaxpaged.api.outputs import CompletionOutput
from jaxpaged.api.pictures import engine_picture
from jaxpaged.cache.compression.given import checked_score
from jaxpaged.cache.compression.tokens import Probe
from jaxpaged.cache.past.value import Past
from jaxpaged.cache.protocols import Method, Score, TransformFunction
from jaxpaged.cache.reading import Resident
from jaxpaged.device.sharding import devices
from jaxpaged.engine import Outcome
from jaxpaged.methods import Transform
from jaxpaged.methods.threshold import keeping
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.viz.figure import plot
from jaxpaged.viz.svg import to_svg


class Context:
    """One sequence that you hold open in an ``LLM``, from ``llm.context`` or ``llm.restore``.

    It always gives what a fresh run of its tokens and edits gives, and a call that fails leaves it
    as it was. ``len(context)`` counts its tokens, and not the positions of any past before them.
    """

    def __init__(self, client: Client, handle: Handle) -> None:
        self._client, self._handle = client, handle

    @property
    def token_ids(self) -> list[int]:
        """A copy of its tokens, including those that compression has dropped from the cache."""
        return self._handle.sequence.own_ids

    def __len__(self) -> int:
        sequence = self._handle.sequence
        return len(sequence.token_ids) - sequence.history.start

    @property
    def logits(self) -> Annotated[np.ndarray, "vocab"]:
        """The float32 logits for the next token, ``[vocab]``."""
        with self._client.computed(self._handle, to_draw=True) as (engine, sequence):
            if sequence.is_empty:
                raise ValueError("an empty context has no logits: extend it first")
            return engine.contexts.logits(sequence)

    @property
    def pages(self) -> dict[str, int]:
        """The pages that it holds, shared ones included, by group."""
        with self._client.computed(self._handle) as (engine, sequence):
            return engine.contexts.pages(sequence)

    @property
    def nbytes(self) -> int:
        """The bytes of the pages that it holds, shared ones included, on all devices."""
        memory = self._client.inputs.sizes.memory
        return memory.pool_bytes(self.pages) * devices(memory.spec.mesh)

    def extend(
        self, tokens: Tokens, all_logits: bool = False
    ) -> Annotated[np.ndarray, "vocab | tokens vocab"]:
        """Appends text or ids, and returns the logits for the next token, ``[vocab]``.

        With ``all_logits`` it returns ``[tokens, vocab]``, where row ``i`` follows ``tokens[i]``.
        """
        return extend_all(self._client, [self._handle], [tokens], all_logits)[0]

    def generate(self, params: SamplingParams | None = None) -> CompletionOutput:
        """Samples one reply, appends it and returns it."""
        client, inputs = self._client, self._client.inputs
        params = inputs.params(params)
        if params.n != 1 or params.prompt_logprobs is not None:
            raise ValueError(
                "a context takes one reply: for n or prompt_logprobs, use llm.generate"
            )
        with client.editing([self._handle]):
            sequence = self._handle.sequence
            request = inputs.to_generate("the context", sequence, params, Outcome.REPLACE)
            client.refresh([self._handle], to_draw=True)
            [(processor, _)] = client.run([request])
        return processor.whole().outputs[0]

    def fork(self) -> "Context":
        """Returns an independent context that shares every page, copy on write."""
        with self._client.computed(self._handle) as (engine, sequence):
            return Context(self._client, Handle(self._client.loop, engine.contexts.fork(sequence)))

    def rewind(self, length: int) -> None:
        """Goes back to the first ``length`` tokens, and recomputes them if pages were released."""
        with self._client.editing([self._handle]):
            with self._client.loop.paused() as engine:
                sequence = self._handle.sequence
                length = validate.integer("the length to rewind to", length, 0, len(self))
                length += sequence.history.start
                if length == len(sequence.token_ids) or engine.contexts.truncate(sequence, length):
                    return
            self._client.run([replacing(sequence, sequence.token_ids[:length])])

    def compress(self, policy: Method) -> None:
        """Keeps the tokens that ``policy``, such as a ``TopTokens``, chooses, and frees the others.

        Its length, its logits and its forks are unchanged.
        """
        self._client.edit(self._handle, policy)

    def transform(self, function: TransformFunction) -> None:
        """Replaces each layer's keys and values by ``function(layer, keys, values)``.

        The function gets and returns float32 ``[tokens, kv_heads, dim]``, as ``read`` has them.
        """
        self.compress(Transform(function))

    def scores(
        self, score: Score, probe: Tokens | None = None
    ) -> Annotated[np.ndarray, "layers kv_heads tokens"]:
        """Returns a score's numbers, which can stand for it in ``compress``. It changes nothing.

        Args:
            score: One of ``jaxpaged.scores``, or a function from ``Tokens``.
            probe: Text or ids that run after the context, and are then discarded. The queries and
                the attention that the score reads are theirs.

        Returns:
            Float32 ``[layers, kv_heads, tokens]``, by position in the sequence. It is NaN where
            there is no token to choose: for a dropped one, and in sliding and KV-sharing layers.
        """
        client, handle = self._client, self._handle
        with client.editing([handle]):
            check_follows_past(handle.sequence)
            end = len(handle.sequence.token_ids)
            probes = None if probe is None else [Probe(client.inputs.probe(probe), 0, end)]
            with client.loop.paused() as engine:
                context = handle.sequence
                scoring = engine.scoring(
                    context.token_ids, context.history, checked_score(score), probes
                )
            with client.observed(handle, [scoring] if len(self) else []) as (engine, context):
                return engine.scores(context, scoring)

    @property
    def kept(self) -> KeptTokens:
        """Which tokens are resident, as bools ``[layers, kv_heads, tokens]``.

        Call it, as ``kept()`` or ``kept(start, end)``, for a picture with the text.
        """
        return kept_tokens(self._client, self._handle)

    def keep(self, mask: Annotated[ArrayLike, "... tokens"]) -> None:
        """Drops the tokens where ``mask`` is False, and frees their pages.

        The mask broadcasts to the shape of ``kept``, so one of ``[tokens]`` cuts a span. Its
        entries for sliding and KV-sharing layers are not used.
        """
        with self._client.editing([self._handle]):
            spec = self._client.inputs.sizes.memory.spec
            self.compress(keeping(checked_mask(mask, self.kept, spec)))

    def read(self, layer: int) -> Resident:
        """Returns a layer's resident ``keys``, ``values`` and ``positions``, as a ``Resident``."""
        with self._client.computed(self._handle) as (engine, sequence):
            return engine.contexts.read(sequence, layer)

    def past(self) -> Past:
        """Returns a copy of its cache as arrays, for ``forward`` and for ``llm.context``."""
        with self._client.computed(self._handle) as (engine, sequence):
            past = engine.contexts.past(sequence)
        return jax.device_put(past).replace(length=past.length, rope_offset=past.rope_offset)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder for ``llm.restore``. An earlier save there is replaced atomically."""
        with self._client.computed(self._handle) as (engine, sequence):
            exported, provenance = engine.contexts.export(sequence), self._client.files.provenance()
        self._client.files.write(path, exported, provenance)

    def plot(self, ax: Any = None) -> Any:
        """Draws its pages with matplotlib, and returns the axes."""
        return plot(engine_picture(self._client, self._handle.sequence), ax)

    def close(self) -> None:
        """Frees its pages, as do ``with`` and garbage collection."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("a Context cannot be copied or pickled: use its fork() or save()")

    def _repr_html_(self) -> str | None:
        if self._client.loop.closed or not self._handle.is_open:
            return None
        return to_svg(engine_picture(self._client, self._handle.sequence))

    def __repr__(self) -> str:
        if not self._handle.is_open:
            return "Context(closed)"
        start = self._handle.sequence.history.start
        return f"Context({len(self):,} tokens{f' after a past of {start:,}' * bool(start)})"


def handle_of(context: Context, client: Client) -> Handle:
    if not isinstance(context, Context):
        raise TypeError(f"expected a Context, from llm.context, not {type(context).__name__}")
    if context._client is not client:
        raise ValueError("this context belongs to another LLM: save it, and restore it here")
    return context._handle


def extend_all(
    client: Client, handles: list[Handle], tokens: list[Tokens], all_logits: bool
) -> list[Annotated[np.ndarray, "vocab | tokens vocab"]]:
    if len(set(handles)) < len(handles):
        raise ValueError("a context is listed twice: fork it, or join its tokens")
    each = zip(names("extension", len(handles)), handles, tokens, strict=True)
    with client.editing(handles):
        results = client.run(
            client.inputs.to_extend(what, handle.sequence, new, all_logits)
            for what, handle, new in each
        )
    logits = [np.stack(processor.logits) for processor, _ in results]
    return logits if all_logits else [rows[0] for rows in logits]
