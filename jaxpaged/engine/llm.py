"""Text in, text out."""

import functools
import numbers
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxpaged import validate
from jaxpaged.cache.backend import check_name
from jaxpaged.cache.retention import Retention
from jaxpaged.cache.spec import KVSpec
from jaxpaged.dtypes import resolve_dtype, resolve_kv_dtype
from jaxpaged.engine.core import Engine
from jaxpaged.engine.jobs import Call, Prompt, Reply
from jaxpaged.engine.outputs import CompletionOutput, RequestOutput, Stats
from jaxpaged.engine.programs import FlatModel
from jaxpaged.engine.runner import Runner
from jaxpaged.engine.sizing import choose_sizes
from jaxpaged.engine.store import Seq
from jaxpaged.forward import Model
from jaxpaged.io.checkpoint import load_model
from jaxpaged.io.tokenizer import Tokenizer
from jaxpaged.models.text import TextAssets
from jaxpaged.params import SamplingParams

Messages = Sequence[Mapping[str, Any]]
PromptLike = str | Sequence[int] | np.ndarray | jax.Array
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
    ) -> None:
        check_name(backend)
        self._dtype = resolve_dtype(dtype, backend)
        kv_dtype = resolve_kv_dtype(self._dtype if kv_dtype is None else kv_dtype)
        module: Any = model
        if isinstance(model, str | os.PathLike):
            module = load_model(model, dtype=self._dtype, overrides=overrides)
            weights = FlatModel.of(module)
        elif overrides:
            raise ValueError("a loaded model cannot take overrides: pass them to load_model")
        else:
            weights = self._snapshot(model)
            self.model = model
        self._text: TextAssets = getattr(module, "text", TextAssets())
        self._sizes = choose_sizes(
            module.kv_spec,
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
        self._engine = Engine(Runner(weights, self._sizes, backend, deterministic), prefix_cache)

    @functools.cached_property
    def model(self) -> Any:
        """The Flax module. It has weights of its own, so training it cannot disturb the engine."""
        return self._snapshot(self._engine.runner.model.build()).build()

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._text.tokenizer

    @property
    def backend(self) -> str:
        return self._engine.runner.backend

    def default_params(self, **changes: Any) -> SamplingParams:
        """What ``params=None`` means: the checkpoint's generation config, here with ``changes``."""
        return SamplingParams(**self._text.sampling_defaults | changes)

    def encode(self, text_or_messages: str | Messages) -> list[int]:
        """The ids that ``generate`` or ``chat`` would use."""
        if self.tokenizer is None:
            raise ValueError("this model has no tokenizer: give it lists of token ids")
        if isinstance(text_or_messages, str):
            return self.tokenizer.encode(text_or_messages)
        return self.tokenizer.encode_chat(text_or_messages)

    def generate(
        self, prompts: PromptLike | Sequence[PromptLike], params: Params = None
    ) -> list[RequestOutput]:
        """Continues one prompt or a list, each text or ids. ``params`` is one, or one for each."""
        listed = _listed(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(listed)
        if len(each) != len(listed):
            raise ValueError(
                f"there are {len(each)} params for {len(listed)} prompts: give one, or one for each"
            )
        with self._engine.turn(), self._engine.call() as call:
            jobs = [
                self._request(call, f"prompt {i}" if len(listed) > 1 else "the prompt", *pair)
                for i, pair in enumerate(zip(listed, each, strict=True))
            ]
            self._engine.submit(jobs)
            self._engine.run(call)
            return [self._output(job) for job in jobs]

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

    def stats(self) -> Stats:
        engine = self._engine
        with engine.turn():
            free = engine.runner.ledger.free
            return Stats(
                free_pages={group: int(free[group]) for group in self._sizes.num_pages},
                total_pages=dict(self._sizes.num_pages),
                prefill_tokens=engine.prefill_tokens,
                preemptions=engine.scheduler.preemptions,
                compiles=engine.compiles,
            )

    def warmup(self) -> None:
        """Compiles every shape now, so that nothing compiles later."""
        with self._engine.turn(), self._engine.atomic():
            self._engine.runner.warmup()

    def clear_cache(self) -> None:
        """Drops the cached prefixes. Open contexts stay."""
        with self._engine.turn(), self._engine.atomic():
            while self._engine.store.evict():
                pass

    def _snapshot(self, model: Any) -> FlatModel:
        if not isinstance(getattr(model, "kv_spec", None), KVSpec):
            raise TypeError(
                "model must be a hub id, a path, or a Flax module with a kv_spec, "
                f"not {type(model).__name__}"
            )

        def copy(x: jax.Array) -> jax.Array:
            floating = jnp.issubdtype(x.dtype, jnp.floating)
            return jnp.array(x, self._dtype if floating else x.dtype, copy=True)

        return FlatModel.of(jax.tree.map(copy, model))

    def _ids(self, what: str, prompt: Any) -> list[int]:
        """Checks text or ids, and gives ids."""
        text = isinstance(prompt, str)
        ids = validate.token_ids(
            what, self.encode(prompt) if text and prompt else [] if text else prompt
        )
        if not len(ids):
            raise ValueError(f"{what} is empty: give it at least one token")
        self._check_vocabulary(what, ids)
        return ids.tolist()

    def _check_vocabulary(self, what: str, ids: np.ndarray) -> None:
        vocab = self._sizes.needs.spec.vocab_size
        if (outside := (ids < 0) | (ids >= vocab)).any():
            raise ValueError(
                f"{what} has the token id {ids[outside][0]}, which is outside the vocabulary: "
                f"use ids from 0 to {vocab - 1}"
            )

    def _request(self, call: Call, what: str, prompt: Any, params: Any) -> Prompt:
        if params is None:
            params = self.default_params()
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, not {type(params).__name__}")
        if params.stop and self.tokenizer is None:
            raise ValueError("stop strings need a tokenizer: use stop_token_ids with this model")
        self._check_vocabulary("stop_token_ids", np.array(params.stop_token_ids))
        tokens = self._ids(what, prompt)
        self._sizes.check_fits(what, len(tokens))
        ends = () if params.ignore_eos else self._text.end_tokens
        return Prompt(
            call=call,
            seq=Seq(tokens),
            tokens=list(tokens),
            params=params,
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            max_tokens=min(params.max_tokens, max(self._sizes.longest - len(tokens), 1)),
            end_tokens=frozenset((*ends, *params.stop_token_ids)),
            tokenizer=self.tokenizer,
            keep=False,
        )

    def _output(self, job: Prompt) -> RequestOutput:
        return RequestOutput(job.tokens, job.cached or 0, list(map(self._completion, job.replies)))

    def _completion(self, reply: Reply) -> CompletionOutput:
        assert reply.finish_reason is not None
        text = reply.transcript.text if reply.transcript else None
        return CompletionOutput(text, reply.token_ids, reply.logprobs, reply.finish_reason)


def _listed(prompts: Any) -> list[Any]:
    """One prompt or many, as many."""
    if isinstance(prompts, np.ndarray | jax.Array):
        return list(np.asarray(prompts)) if prompts.ndim == 2 else [prompts]
    if not isinstance(prompts, list | tuple) or not prompts:
        return [prompts]
    is_id = isinstance(prompts[0], numbers.Number) or getattr(prompts[0], "ndim", 1) == 0
    return [prompts] if is_id else list(prompts)
