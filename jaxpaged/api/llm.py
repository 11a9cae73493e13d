"""``LLM``, which takes prompts and returns replies, scores and contexts."""

import dataclasses
import functools
import inspect
import itertools
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Annotated, Any

import numpy as np
from flax import nnx

from jaxpaged import validate
from jaxpaged.api import likelihood, streams
from jaxpaged.api.client import Client, Handle
from jaxpaged.api.context import Context, extend_all, handle_of
from jaxpaged.api.identity import identity_of
from jaxpaged.api.inputs import Inputs, Tokens, listed, names, seed_source
from jaxpaged.api.loading import Served, drafter_maker, load_served
from jaxpaged.api.output_processor import OutputProcessor
from jaxpaged.api.outputs import Likelihood, RequestOutput, Stats
from jaxpaged.api.pictures import engine_picture
from jaxpaged.api.saving.context_files import ContextFiles
from jaxpaged.cache.past.value import Past
from jaxpaged.cache.protocols import Score
from jaxpaged.device.forks import check_not_forked
from jaxpaged.driver.calls import FutureCall
from jaxpaged.driver.compiler import counted_by
from jaxpaged.driver.loop import Loop
from jaxpaged.engine import IN_PAST, Engine, EngineConfig, Outcome, settings_help
from jaxpaged.io.saved.fingerprint import digest
from jaxpaged.models.forward import Model
from jaxpaged.models.relayout import decoders_in
from jaxpaged.models.serving.snapshot import float_copy, snapshot_like
from jaxpaged.models.weights.forms import WeightForm
from jaxpaged.progress import Progress
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.text.messages import ChatOptions, Messages, Tools, is_conversation
from jaxpaged.text.tokenizer import Tokenizer, encode_rendered, render
from jaxpaged.viz.figure import plot
from jaxpaged.viz.svg import to_svg

PromptLike = Tokens | Context
Params = SamplingParams | Sequence[SamplingParams | None] | None


class LLM:
    """Serves a model through a paged cache, with continuous batching.

    ``generate``, ``chat``, ``stream`` and ``submit`` take requests, and ``context`` opens a
    sequence that you can fork, rewind, compress and save. Many threads may call it at once.

    Args:
        model: A name on the Hugging Face hub, a checkpoint or LoRA folder, a ``.gguf`` file, or a
            loaded model, whose weights it copies.
    """

    def __init__(self, model: str | os.PathLike[str] | Model, **settings: Any) -> None:
        check_not_forked()
        self._config = config = EngineConfig(**settings)
        self._name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        with (bar := Progress(config.progress)).showing():
            served = load_served(model, config)
            self._new_drafter = drafter_maker(config, served)
            self._start(served, bar)
        # Weak, so that its memory can be freed.
        self._given: Callable[[], Any] = weakref.ref(model) if self._name is None else lambda: None

    def _start(self, served: Served, bar: Progress) -> None:
        model, spec, text = served
        self._engine = engine = Engine(model, spec, self._config, text.tokenizer, self._new_drafter)
        self._inputs = Inputs(text, engine, seed_source(spec.mesh))
        self._loop = Loop(engine, bar)
        self._client = Client(self._loop, self._inputs, ContextFiles(engine, self._loop))

    @property
    def model(self) -> Any:
        """The Flax module, with float weights. Training it does not change what is served."""
        given = self._given()
        if given is None:
            return self._copy
        return given if all(x.form is WeightForm.FLOAT for x in decoders_in(given)) else self._copy

    @functools.cached_property
    def _copy(self) -> Any:
        return float_copy(self._engine.model)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The model's tokenizer, or None if it works on token ids alone."""
        return self._inputs.text.tokenizer

    @property
    def backend(self) -> str:
        """The backend in use: ``"pallas"``, ``"native"``, ``"xla"`` or ``"interpret"``."""
        return self._engine.backend

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that decide its results, as JSON values with every default filled in."""
        return {"model": self._name} | self._engine.settings()

    @property
    def fingerprint(self) -> str:
        """A digest of what the model computes, weights included, wherever it was loaded from."""
        with self._loop.paused():
            return digest(self._client.files.provenance()["model"])

    @property
    def identity(self) -> dict[str, Any]:
        """JSON values that are equal for two ``LLM``s which give the same answers, to rounding.

        Unlike ``settings``, it goes by the contents of the weights, the tokenizer and the methods,
        and leaves out sizes and the backend. Store it beside results that you may add to later.
        """
        return identity_of(self._engine, self._inputs.text, self.fingerprint)

    def default_params(self, **changes: Any) -> SamplingParams:
        """Returns the checkpoint's sampling defaults, which ``params=None`` means, with changes."""
        return self._inputs.default_params(**changes)

    def encode(
        self,
        text_or_messages: str | Messages,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Returns the ids that ``generate`` would use for a text, or ``chat`` for messages."""
        options = ChatOptions.of(tools, chat_template_kwargs, continue_final_message)
        tokenizer = self._inputs.tokenizer
        if isinstance(text_or_messages, str):
            options.check_unused("a text")
            return tokenizer.encode(text_or_messages)
        return encode_rendered(tokenizer, render(tokenizer, text_or_messages, options).text)

    def check(
        self,
        prompt: PromptLike | Messages,
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Returns a prompt's ids, or raises what ``generate`` would. It runs no step."""
        options = ChatOptions.of(tools, chat_template_kwargs, continue_final_message)
        self._inputs.params(params)
        tokens, _ = self._inputs.rendered("the prompt", self._unwrapped(prompt), options)
        return [x for x in self._inputs.ids("the prompt", tokens) if x != IN_PAST]

    def generate(
        self, prompts: PromptLike | Sequence[PromptLike], params: Params = None, keep: bool = False
    ) -> list[RequestOutput]:
        """Continues one prompt or a list of them, and returns a ``RequestOutput`` for each.

        Args:
            prompts: Each is text, token ids, or a ``Context``, which is left as it was.
            params: One ``SamplingParams``, or one for each prompt. By default, the checkpoint's.
            keep: Gives each reply an open ``.context``, to go on from.
        """
        return self._generate(listed(prompts), params, keep)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        keep: bool = False,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answers one conversation or a list of them, through the checkpoint's chat template.

        ``params``, ``keep`` and the result are as in ``generate``. Each reply has a ``.message``.

        Args:
            messages: Dicts with a ``role`` and a ``content``, as in OpenAI's API.
            tools: The schemas of the functions that the model may call.
            chat_template_kwargs: The template's variables, such as ``{"enable_thinking": False}``.
            continue_final_message: Goes on from the last message, and starts no new one.
        """
        options = ChatOptions.of(tools, chat_template_kwargs, continue_final_message)
        if isinstance(messages, str) or not isinstance(messages, Sequence):
            raise TypeError(
                "chat takes a list of messages, such as [{'role': 'user', 'content': 'Hi'}]"
            )
        many = bool(messages) and all(isinstance(x, list | tuple) for x in messages)
        conversations: Any = messages if many else [messages]
        each = zip(names("prompt", len(conversations)), conversations, strict=True)
        ids, chats = zip(*(self._inputs.conversation(*x, options) for x in each), strict=True)
        return self._generate(list(ids), params, keep, chats)

    def submit(
        self,
        prompt: PromptLike | Messages,
        params: SamplingParams | None = None,
        *,
        on_update: Callable[[RequestOutput], object] | None = None,
        cache_salt: str | None = None,
        group: Hashable = None,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> Future[RequestOutput]:
        """Starts a request, and returns at once a future of its output, which ``cancel()`` ends.

        Args:
            prompt: Text, ids, a ``Context``, or messages with the keywords of ``chat``.
            params: How to sample. By default, as the checkpoint says.
            on_update: Gets a ``RequestOutput`` of what is new since its last call. It runs between
                steps, so it must be quick. If it raises, the request fails.
            cache_salt: The request shares cached prefixes only with those of the same salt.
            group: Requests of one group count as one when the batch's rows are shared out.
        """
        validate.instance("cache_salt", cache_salt, str | None, "a string")
        hash(group)  # Here, since the scheduler would fail every request in its step.
        if not (on_update is None or callable(on_update)):
            raise TypeError(f"on_update must be a function, not {type(on_update).__name__}")
        options = ChatOptions.of(tools, chat_template_kwargs, continue_final_message)
        params = self._inputs.params(params, cache_salt)
        processor = self._processor("the prompt", prompt, params, options, cache_salt)
        processor.request.tenant = group
        self._loop.submit(call := FutureCall(processor, on_update))
        return call.future

    def stream(
        self,
        prompt: PromptLike | Messages,
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> Iterator[str]:
        """Returns an iterator over the pieces of one reply's text. Dropping it frees its pages."""
        options = ChatOptions.of(tools, chat_template_kwargs, continue_final_message)
        params = self._inputs.params(params)
        if params.n != 1 or self.tokenizer is None:
            raise ValueError("stream needs n=1 and a model with a tokenizer: use generate instead")
        processor = self._processor("the prompt", prompt, params, options)
        self._refresh([prompt])
        return streams.text_pieces(self._loop, processor)

    def generate_each(
        self,
        prompts: Iterable[
            PromptLike | Messages | tuple[PromptLike | Messages, SamplingParams | None]
        ],
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> Iterator[tuple[int, RequestOutput]]:
        """Yields ``(index, RequestOutput)`` as requests finish, and reads prompts as it needs them.

        An item may be a ``(prompt, params)`` pair. The keywords of ``chat`` apply to messages.
        """
        if isinstance(prompts, str) or is_conversation(prompts):
            raise TypeError("generate_each takes an iterable of prompts, not one text or chat")
        options = ChatOptions.of(tools, chat_template_kwargs, continue_final_message)
        shared = self._inputs.params(params)

        def processor(index: int, item: Any) -> OutputProcessor:
            prompt, own = item if _is_pair(item) else (item, None)
            checked = shared if own is None else self._inputs.params(own)
            applied = options if is_conversation(prompt) else ChatOptions()
            return self._processor(f"prompt {index}", prompt, checked, applied)

        processors = itertools.starmap(processor, enumerate(prompts))
        return streams.as_completed(self._loop, processors, ahead=2 * self._engine.max_rows)

    def score(
        self, prompts: PromptLike | Sequence[PromptLike]
    ) -> list[Annotated[np.ndarray, "length-1"]]:
        """Returns, for each prompt, the float32 log-probability of each token but the first."""
        each = listed(prompts)
        results = self._client.run(
            self._inputs.to_score(what, self._unwrapped(prompt))
            for what, prompt in zip(names("prompt", len(each)), each, strict=True)
        )
        return [np.array([x.logprob for x in result.scores], np.float32) for result, _ in results]

    def loglikelihood(
        self, prompts: PromptLike | Sequence[PromptLike], continuations: Tokens | Sequence[Tokens]
    ) -> list[Likelihood]:
        """Returns a ``Likelihood`` of each continuation after its prompt.

        One prompt may stand for all of them. A prompt that several pairs share is computed once.
        """
        if isinstance(prompts, list | tuple) and not prompts and not len(continuations):
            return []
        each, following = listed(prompts), listed(continuations)
        each = each * len(following) if len(each) == 1 else each
        if len(each) != len(following):
            raise ValueError(
                f"{len(each)} prompts for {len(following)} continuations: give one, or one each"
            )
        return likelihood.loglikelihood(self._client, [*map(self._handled, each)], following)

    def perplexity(
        self, text: PromptLike, window: int | None = None, stride: int | None = None
    ) -> float:
        """Returns a text's perplexity, scoring each token but the first once.

        A long text is read in windows of ``window`` tokens, by default the longest sequence, that
        advance by ``stride``, by default half a window.
        """
        return likelihood.perplexity(self._client, self._handled(text), window, stride)

    def context(
        self, prompt: PromptLike, *, observe: Score | Sequence[Score] = (), past: Past | None = None
    ) -> Context:
        """Computes a prompt, and returns it as a ``Context`` to extend, fork, rewind and save.

        Args:
            prompt: Text, ids, or a context to fork.
            observe: Scores that it will be given. What they read is recorded as the prompt is
                computed, which saves computing it again for them.
            past: What its cache starts as. The prompt follows it, and the context keeps a copy.
        """
        if past is not None and isinstance(prompt, Context):
            raise ValueError("a past is followed by text or ids: pass the context's token_ids")
        paged = None if past is None else self._client.page_past(past)
        request = self._inputs.to_open("the prompt", self._unwrapped(prompt), observe, paged)
        if isinstance(prompt, Context):
            return prompt.fork()
        [(_, [handle])] = self._client.run([request])
        return Context(self._client, handle)

    def extend(
        self, contexts: Sequence[Context], tokens: Sequence[Tokens], all_logits: bool = False
    ) -> list[Annotated[np.ndarray, "vocab | tokens vocab"]]:
        """Runs ``Context.extend`` on many contexts in one batch. If it fails, none is changed."""
        if isinstance(contexts, Context) or isinstance(tokens, str) or len(contexts) != len(tokens):
            raise ValueError("extend takes a list of contexts, and a list with tokens for each")
        handles = [handle_of(context, self._client) for context in contexts]
        return extend_all(self._client, handles, list(tokens), all_logits)

    def restore(self, path: str | os.PathLike[str]) -> Context:
        """Returns the context that ``Context.save`` wrote, in this process or another."""
        files = self._client.files
        with self._loop.paused() as engine:
            engine.contexts.check_room(1)
            provenance = files.provenance()
        exported = files.read(path, provenance)
        with self._loop.paused() as engine:
            if files.provenance() != provenance:  # Another thread has updated the weights.
                exported = exported._replace(pages=None)
            handle = Handle(self._loop, engine.load(exported, str(path)))
        try:
            self._client.refresh([handle])
        except BaseException:
            handle.close()
            raise
        return Context(self._client, handle)

    def stats(self) -> Stats:
        """Returns the free pages, the sequences under way, and totals since the start."""
        with self._loop.paused() as engine:
            return Stats(
                **engine.counters(),
                total_pages=dict(engine.sizes.num_pages),
                compiles=self._loop.compiler.count,
            )

    def warmup(self) -> None:
        """Compiles every shape now, so that nothing compiles later."""
        self._loop.work_through(self._engine.warmup())
        with self._loop.paused():
            self._client.files.provenance()

    def clear_cache(self) -> None:
        """Drops the cached prefixes. Open contexts stay."""
        with self._loop.paused() as engine:
            engine.clear_cache()

    def sleep(self) -> None:
        """Gives back the pools, as for a training step, once the requests under way have ended.

        Open contexts recompute when next used, and any call that needs the pools wakes it.
        """
        with self._loop.idle() as engine:
            engine.sleep()

    def wake(self) -> None:
        """Allocates the pools again after ``sleep``. Nothing has to compile again."""
        with self._loop.paused() as engine:
            engine.wake()

    def close(self) -> None:
        """Cancels its futures and gives back the pools. Its contexts cannot be used again."""
        self._loop.close()

    def update_weights(self, model: Model | nnx.State) -> None:
        """Serves these weights, all or some, once the requests under way have ended.

        Cached prefixes are dropped, open contexts recompute when next used, and streams raise.
        Nothing recompiles, unless stored matrices cannot hold the new values and become float.
        """
        changed = RuntimeError("the weights changed during this stream: start again")
        with self._loop.idle() as engine:
            with counted_by(None):  # Casting the caller's arrays is no program of the engine's.
                weights = snapshot_like(model, engine.model, copy=self._config.copy_weights)
            self._loop.fail_streams(changed)
            engine.set_model(weights)
            self._client.files.forget_weights()
            self._given = (lambda: None) if isinstance(model, nnx.State) else weakref.ref(model)
            if self.__dict__.get("_copy") is not model:
                self.__dict__.pop("_copy", None)

    def plot(self, ax: Any = None) -> Any:
        """Draws the pages of every sequence with matplotlib, and returns the axes."""
        return plot(engine_picture(self._client), ax)

    def _repr_html_(self) -> str | None:
        return None if self._loop.closed else to_svg(engine_picture(self._client))

    def __repr__(self) -> str:
        sizes = self._engine.sizes  # Only what is fixed, so that a debugger can ask during a step.
        pools = f"num_pages={sizes.num_pages}, max_len={sizes.max_len}"
        settings = f"{self._engine.model.dtype}, {pools}, backend={self.backend!r}"
        return f"LLM({'closed' if self._loop.closed else settings})"

    def _handled(self, prompt: PromptLike) -> Any:
        return handle_of(prompt, self._client) if isinstance(prompt, Context) else prompt

    def _unwrapped(self, prompt: PromptLike | Messages) -> Any:
        return handle_of(prompt, self._client).sequence if isinstance(prompt, Context) else prompt

    def _generate(
        self, prompts: list[Any], params: Params, keep: bool, chats: Sequence[Any] = ()
    ) -> list[RequestOutput]:
        count = len(prompts)
        if not isinstance(params, Sequence):
            checked = [self._inputs.params(params)] * count
        elif len(params) == count:
            checked = [self._inputs.params(x) for x in params]
        else:
            raise ValueError(f"{len(params)} params for {count} prompts: give one, or one each")
        outcome = Outcome.OPEN if keep else Outcome.CACHE
        given = itertools.zip_longest(names("prompt", count), prompts, checked, chats)
        requests = [
            self._inputs.to_generate(what, self._unwrapped(prompt), options, outcome, chat=chat)
            for what, prompt, options, chat in given
        ]
        self._refresh(prompts)
        each = itertools.zip_longest(requests, chats)
        results = self._client.collect(
            [OutputProcessor(x, self.tokenizer, chat) for x, chat in each]
        )
        return [self._with_contexts(processor.whole(), kept) for processor, kept in results]

    def _processor(
        self,
        what: str,
        prompt: PromptLike | Messages,
        params: SamplingParams,
        options: ChatOptions,
        salt: str | None = None,
    ) -> OutputProcessor:
        tokens, chat = self._inputs.rendered(what, self._unwrapped(prompt), options)
        request = self._inputs.to_generate(what, tokens, params, salt=salt, chat=chat)
        return OutputProcessor(request, self.tokenizer, chat)

    def _refresh(self, prompts: list[Any]) -> None:
        """Recomputes the contexts among the prompts that need it, so that they keep the result."""
        handles = [handle_of(x, self._client) for x in prompts if isinstance(x, Context)]
        self._client.refresh(handles, to_draw=True)

    def _with_contexts(self, result: RequestOutput, kept: list[Handle]) -> RequestOutput:
        for index, handle in enumerate(kept):
            context = Context(self._client, handle)
            result.outputs[index] = dataclasses.replace(result.outputs[index], context=context)
        return result


# `help(LLM)` and a notebook's completion show each setting as a keyword.
_model, _ = inspect.signature(LLM).parameters.values()
_keywords = inspect.signature(EngineConfig).parameters.values()
LLM.__signature__ = inspect.Signature([_model, *_keywords])  # type: ignore[attr-defined]
LLM.__doc__ = inspect.cleandoc(LLM.__doc__ or "") + settings_help()


def client_of(llm: LLM) -> Client:
    return validate.instance("llm", llm, LLM, "a jp.LLM")._client


def on_same_weights(llm: LLM, **changes: Any) -> LLM:
    """Returns another ``LLM`` with these settings changed. It has pools of its own."""
    other, engine = object.__new__(LLM), llm._engine
    other._config = config = dataclasses.replace(llm._config, **changes)
    other._name, other._given, other._new_drafter = llm._name, llm._given, llm._new_drafter
    other._start(Served(engine.model, engine.spec, llm._inputs.text), Progress(config.progress))
    return other


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], SamplingParams | None)
