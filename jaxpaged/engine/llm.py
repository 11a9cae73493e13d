"""Text in, text out."""

import dataclasses
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxpaged.cache.backend import check_name
from jaxpaged.cache.retention import Retention
from jaxpaged.dtypes import resolve_dtype, resolve_kv_dtype
from jaxpaged.engine import saving, steering
from jaxpaged.engine.context import Context
from jaxpaged.engine.core import Engine
from jaxpaged.engine.guard import deferred_interrupt
from jaxpaged.engine.inputs import Inputs, Tokens, listed, names, seed_source
from jaxpaged.engine.jobs import Call, Prompt, Read
from jaxpaged.engine.outputs import RequestOutput, Stats
from jaxpaged.engine.picture import engine_picture
from jaxpaged.engine.programs import FlatModel
from jaxpaged.engine.runner import Runner
from jaxpaged.engine.sizing import choose_sizes
from jaxpaged.engine.snapshot import snapshot, snapshot_like
from jaxpaged.engine.store import Seq
from jaxpaged.forward import Model
from jaxpaged.io.checkpoint import load_model
from jaxpaged.io.text_assets import with_tokenizer
from jaxpaged.io.tokenizer import Tokenizer
from jaxpaged.memory import parse_bytes
from jaxpaged.models.text import TextAssets
from jaxpaged.params import SamplingParams
from jaxpaged.viz.figure import plot
from jaxpaged.viz.svg import to_svg

Messages = Sequence[Mapping[str, Any]]
PromptLike = Tokens | Context
Params = SamplingParams | Sequence[SamplingParams | None] | None


class LLM:
    """Generates through a paged cache, with continuous batching. See docs/interface.md."""

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        *,
        dtype: DTypeLike | None = None,
        kv_dtype: DTypeLike | None = None,
        backend: str = "auto",
        page_size: int = 16,
        kv_memory: int | str | None = None,
        num_pages: int | Mapping[str, int] | None = None,
        max_len: int | None = None,
        max_seqs: int | None = None,
        max_contexts: int = 1024,
        chunk_size: int | None = None,
        retention: Retention | Mapping[str, Retention] | None = None,
        prefix_cache: bool = True,
        deterministic: bool = False,
        overrides: Mapping[str, Any] | None = None,
        mesh: Mesh | None = None,
        tokenizer: Any = None,
    ) -> None:
        check_name(backend)
        self._dtype = resolve_dtype(dtype, backend)
        kv_dtype = resolve_kv_dtype(self._dtype if kv_dtype is None else kv_dtype)
        kv_memory = None if kv_memory is None else parse_bytes(kv_memory)
        module: Any = model
        self._given: Callable[[], Any] = lambda: None  # Weak, so that its memory can be freed.
        if isinstance(model, str | os.PathLike):
            module = load_model(model, dtype=self._dtype, overrides=overrides, mesh=mesh)
            weights = FlatModel.of(module)
        elif overrides:
            raise ValueError("a loaded model cannot take overrides: pass them to load_model")
        else:
            weights = snapshot(model, self._dtype, mesh)
            self._given = weakref.ref(model)
        text = getattr(module, "text", None)
        text = text if isinstance(text, TextAssets) else TextAssets()
        sizes = choose_sizes(
            spec := weights.build().kv_spec,
            weight_bytes=sum(leaf.nbytes for leaf in weights.leaves),
            kv_dtype=kv_dtype,
            page_size=page_size,
            kv_memory=kv_memory,
            num_pages=num_pages,
            max_len=max_len,
            max_seqs=max_seqs,
            max_contexts=max_contexts,
            chunk_size=chunk_size,
            retention=retention,
        )
        text = text if tokenizer is None else with_tokenizer(text, tokenizer)
        self._inputs = Inputs(text, sizes, seed_source(spec.mesh))
        self._engine = Engine(Runner(weights, sizes, backend, deterministic), prefix_cache)

    @property
    def model(self) -> Any:
        """The Flax module. It has weights of its own, so training it cannot disturb the engine."""
        return self._given() or self._copy

    @functools.cached_property
    def _copy(self) -> Any:
        return snapshot(self._engine.runner.model.build(), self._dtype).build()

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._inputs.text.tokenizer

    @property
    def backend(self) -> str:
        return self._engine.runner.backend

    def default_params(self, **changes: Any) -> SamplingParams:
        """What ``params=None`` means: the checkpoint's generation config, here with ``changes``."""
        return SamplingParams(**self._inputs.text.sampling_defaults | changes)

    def encode(self, text_or_messages: str | Messages) -> list[int]:
        """The ids that ``generate`` or ``chat`` would use."""
        if isinstance(text_or_messages, str):
            return self._inputs.tokenizer.encode(text_or_messages)
        return self._inputs.tokenizer.encode_chat(text_or_messages)

    def generate(
        self, prompts: PromptLike | Sequence[PromptLike], params: Params = None, keep: bool = False
    ) -> list[RequestOutput]:
        """Continues one prompt or a list. Each is text, ids, or a context, which is left as it was.

        ``params`` is one value or one for each prompt. With ``keep``, replies have a ``.context``.
        """
        with self._engine.turn(), self._engine.call() as call:
            jobs = self._submit(call, listed(prompts), params, keep)
            self._engine.run(call)
            return [self._output(job) for job in jobs]

    def _generate_each(
        self,
        prompts: Iterable[Tokens],
        params: SamplingParams,
        deliver: Callable[[int, RequestOutput], None],
    ) -> None:
        """Reads prompts as they are needed, and delivers each result as it ends, even on Ctrl-C."""
        engine, numbered = self._engine, enumerate(prompts)
        jobs: dict[int, Prompt] = {}
        with engine.turn(), engine.call() as call:
            while True:
                room = 2 * engine.scheduler.seats - len(jobs)
                for index, prompt in itertools.islice(numbered, room):
                    [jobs[index]] = self._submit(call, [prompt], params, keep=False)
                if not jobs:
                    return
                try:
                    engine.run(call, until=lambda: any(job.finished for job in jobs.values()))
                finally:
                    with deferred_interrupt():
                        for index in [index for index, job in jobs.items() if job.finished]:
                            deliver(index, self._output(jobs.pop(index)))

    def chat(
        self, messages: Messages | Sequence[Messages], params: Params = None
    ) -> list[RequestOutput]:
        """``generate`` through the checkpoint's chat template, for one conversation or a list."""
        if isinstance(messages, str) or not isinstance(messages, Sequence):
            raise TypeError(
                "chat takes a list of messages, such as [{'role': 'user', 'content': 'Hi'}]"
            )
        many = bool(messages) and all(isinstance(x, list | tuple) for x in messages)
        conversations: Any = messages if many else [messages]
        return self.generate([self.encode(x) for x in conversations], params)

    def stream(self, prompt: PromptLike, params: SamplingParams | None = None) -> Iterator[str]:
        """The text of one reply, piece by piece. Dropping the iterator frees its pages."""
        pieces = self._pieces(prompt, params)
        next(pieces)  # So bad arguments raise here, and a stream that is never read is still freed.
        return pieces

    def _pieces(self, prompt: PromptLike, params: SamplingParams | None) -> Iterator[str]:
        if self._inputs.params(params).n != 1 or self.tokenizer is None:
            raise ValueError("stream needs n=1 and a model with a tokenizer: use generate instead")
        engine, call, shown = self._engine, Call(), 0

        def settled() -> str:
            transcript = job.replies[0].transcript if job.replies else None
            return transcript.text[shown : transcript.settled] if transcript else ""

        try:
            with engine.turn():
                [job] = self._submit(call, [prompt], params, keep=False)
            yield ""
            while True:
                with engine.turn(settle=False):
                    engine.run(call, until=lambda: bool(settled()))
                    if not (piece := settled()):
                        return
                shown += len(piece)
                yield piece
        finally:
            engine.abandoned.append(call)

    def score(
        self, prompts: PromptLike | Sequence[PromptLike]
    ) -> list[Annotated[np.ndarray, "length-1"]]:
        """For each prompt, the float32 log-probability of each token but the first."""

        def logprobs(tokens: list[int], states: np.ndarray, start: int) -> np.ndarray:
            targets = tokens[start + 1 : start + 1 + len(states)]
            return self._engine.runner.score(states, targets)[: len(targets)]

        with self._engine.turn(), self._engine.call() as call:
            jobs, each = [], listed(prompts)
            for what, prompt in zip(names("prompt", len(each)), each, strict=True):
                tokens = self._ids(what, prompt)
                convert = functools.partial(logprobs, tokens)
                jobs.append(Read(call=call, seq=Seq(tokens), first=0, convert=convert))
            self._engine.submit(jobs)
            self._engine.run(call)
            return [np.concatenate(job.parts) for job in jobs]

    def context(self, prompt: PromptLike) -> Context:
        """Computes a prompt, and keeps it for you to extend, fork, rewind and save."""
        with self._engine.turn():
            tokens = self._ids("the prompt", prompt)
            with steering.opening(self._engine) as seq:
                seq.tokens = tokens
                steering.refresh(self._engine, [seq])
                return Context(self, seq)

    def extend(
        self, contexts: Sequence[Context], tokens: Sequence[Tokens], all_logits: bool = False
    ) -> list[np.ndarray]:
        """``Context.extend`` for many contexts in one batch. If it fails, none is changed."""
        if isinstance(contexts, Context) or isinstance(tokens, str) or len(contexts) != len(tokens):
            raise ValueError("extend takes a list of contexts, and a list with tokens for each")
        with self._engine.turn():
            appends: dict[Seq, list[int]] = {}
            for what, context, new in zip(
                names("extension", len(tokens)), contexts, tokens, strict=True
            ):
                if (seq := self._own(context)) in appends:
                    raise ValueError("a context is listed twice: fork it, or join its tokens")
                appends[seq] = self._inputs.ids(what, new, after=len(seq.tokens))
            return steering.extend(self._engine, appends, all_logits) if appends else []

    def restore(self, path: str | os.PathLike[str]) -> Context:
        """Opens what ``Context.save`` wrote, in this process or another."""
        with self._engine.turn(), steering.opening(self._engine) as seq:
            saving.restore(self._engine, seq, path)
            steering.refresh(self._engine, [seq])
            return Context(self, seq)

    def stats(self) -> Stats:
        engine = self._engine
        with engine.turn():
            free = engine.runner.ledger.free
            return Stats(
                free_pages={group: int(free[group]) for group in self._inputs.sizes.num_pages},
                total_pages=dict(self._inputs.sizes.num_pages),
                prefill_tokens=engine.prefill_tokens,
                preemptions=engine.scheduler.preemptions,
                compiles=engine.compiles,
            )

    def warmup(self) -> None:
        """Compiles every shape now, so that nothing compiles later."""
        with self._engine.turn():
            programs, more = self._engine.runner.warmup(self._engine.store.free_slots[-1]), True
            while more:
                with self._engine.atomic():
                    more = next(programs, False)

    def clear_cache(self) -> None:
        """Drops the cached prefixes. Open contexts stay."""
        with self._engine.turn(), self._engine.atomic():
            while self._engine.store.evict():
                pass

    def close(self) -> None:
        """Gives back the pools. Neither the LLM nor its contexts can be used again."""
        self._engine.close()

    def update_weights(self, model: Model) -> None:
        """Serves a copy of these weights from now on, with no recompile.

        Cached prefixes are dropped, open contexts recompute when next used, and streams raise.
        """
        engine = self._engine
        weights = snapshot_like(model, engine.runner.model)
        with engine.turn(), engine.atomic():
            engine.runner.swap(weights)
            engine.rebuild(RuntimeError("the weights changed during this stream: start again"))
            self._given = weakref.ref(model)
            if self.__dict__.get("_copy") is not model:
                self.__dict__.pop("_copy", None)

    def plot(self, ax: Any = None) -> Any:
        """Draws the pages of every sequence with matplotlib, and returns the axes."""
        return plot(engine_picture(self._engine, self.tokenizer), ax)

    def _repr_html_(self) -> str | None:
        return None if self._engine.closed else to_svg(engine_picture(self._engine, self.tokenizer))

    def __repr__(self) -> str:
        sizes = self._inputs.sizes  # Only what is fixed, so that a debugger can ask during a step.
        pools = f"num_pages={sizes.num_pages}, max_len={sizes.max_len}"
        settings = f"{self._dtype}, {pools}, backend={self.backend!r}"
        return f"LLM({'closed' if self._engine.closed else settings})"

    def _own(self, context: Context) -> Seq:
        if not isinstance(context, Context):
            raise TypeError(f"expected a Context, from llm.context, not {type(context).__name__}")
        if context._llm is not self:
            raise ValueError("this context belongs to another LLM: save it, and restore it here")
        return context._seq

    def _ids(self, what: str, prompt: PromptLike) -> list[int]:
        return self._inputs.ids(
            what, self._own(prompt).tokens if isinstance(prompt, Context) else prompt
        )

    def _submit(self, call: Call, prompts: list[Any], params: Params, keep: bool) -> list[Prompt]:
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(
                f"{len(each)} params for {len(prompts)} prompts: give one, or one each"
            )
        prompts = [self._own(x) if isinstance(x, Context) else x for x in prompts]
        jobs = [
            self._inputs.request(call, *request, keep)
            for request in zip(names("prompt", len(prompts)), prompts, each, strict=True)
        ]
        self._engine.check_room(sum(job.params.n for job in jobs) if keep else 0)
        steering.refresh(self._engine, [job.seq for job in jobs if job.in_place], hidden=True)
        self._engine.submit(jobs)
        return jobs

    def _output(self, job: Prompt) -> RequestOutput:
        outputs = [
            dataclasses.replace(x.output(), context=Context(self, x.seq) if job.keep else None)
            for x in job.replies
        ]
        return RequestOutput(job.tokens, job.cached or 0, outputs)
