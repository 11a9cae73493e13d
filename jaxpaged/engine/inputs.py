"""Checks what users pass, and turns it into ids and jobs, before any page is taken."""

import dataclasses
import numbers
import random
import secrets
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpaged import validate
from jaxpaged.engine import processing
from jaxpaged.engine.jobs import Call, Prompt
from jaxpaged.engine.sizing import Sizes
from jaxpaged.engine.store import Seq
from jaxpaged.io.tokenizer import Tokenizer
from jaxpaged.models.text import TextAssets
from jaxpaged.params import SamplingParams
from jaxpaged.sharding import from_each_host

Tokens = str | Sequence[int] | np.ndarray | jax.Array


def listed(prompts: Any) -> list[Any]:
    """One prompt or many, as many."""
    if isinstance(prompts, np.ndarray | jax.Array):
        return list(np.asarray(prompts)) if prompts.ndim == 2 else [prompts]
    if not isinstance(prompts, list | tuple) or not prompts:
        return [prompts]
    is_id = isinstance(prompts[0], numbers.Number) or getattr(prompts[0], "ndim", 1) == 0
    return [prompts] if is_id else list(prompts)


def names(noun: str, count: int) -> list[str]:
    """What to call each item in a message."""
    return [f"the {noun}"] if count == 1 else [f"{noun} {index}" for index in range(count)]


def seed_source(mesh: Mesh | None) -> random.Random:
    """For requests with no seed: fresh in each run, and the same on each host."""
    entropy = np.frombuffer(secrets.token_bytes(16), np.uint8)
    return random.Random(from_each_host(entropy, mesh)[0].tobytes())


@dataclasses.dataclass(frozen=True)
class Inputs:
    text: TextAssets
    sizes: Sizes
    seeds: random.Random

    @property
    def tokenizer(self) -> Tokenizer:
        if self.text.tokenizer is None:
            raise ValueError("this model has no tokenizer, so it works on lists of token ids alone")
        return self.text.tokenizer

    def ids(self, what: str, tokens: Any, after: int = 0) -> list[int]:
        """Text or ids that will follow ``after`` others."""
        if isinstance(tokens, str) and after:
            tokens = self.tokenizer.encode_continuation(tokens)
        elif isinstance(tokens, str):
            tokens = self.tokenizer.encode(tokens) if tokens else []
        ids = validate.token_ids(what, tokens)
        if not len(ids):
            raise ValueError(f"{what} is empty: give it at least one token")
        validate.in_vocabulary(what, ids, self.sizes.needs.spec.vocab_size)
        self.sizes.check_fits(f"with {what}, the context" if after else what, after + len(ids))
        return ids.tolist()

    def params(self, params: Any) -> SamplingParams:
        if params is None:
            return SamplingParams(**self.text.sampling_defaults)
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, not {type(params).__name__}")
        if params.stop and self.text.tokenizer is None:
            raise ValueError("stop strings need a tokenizer: use stop_token_ids with this model")
        vocab_size = self.sizes.needs.spec.vocab_size
        validate.in_vocabulary("stop_token_ids", np.array(params.stop_token_ids), vocab_size)
        if params.logits_processor:
            processing.check(params, vocab_size, self.sizes.max_len)
        return params

    def request(self, call: Call, what: str, prompt: Any, params: Any, keep: bool) -> Prompt:
        """``prompt`` is text, ids, or the sequence of an open context."""
        params, is_context = self.params(params), isinstance(prompt, Seq)
        seq = prompt if is_context else Seq(self.ids(what, prompt))
        if not seq.tokens:
            raise ValueError(f"{what} is an empty context: extend it first")
        if keep:
            self.sizes.check_fits(f"with one token more, {what}", len(seq.tokens) + 1)
        ends = () if params.ignore_eos else self.text.end_tokens
        return Prompt(
            call=call,
            seq=seq,
            in_place=is_context,
            cached=len(seq.tokens) if is_context else None,
            tokens=list(seq.tokens),
            params=params,
            seed=self.seeds.getrandbits(64) if params.seed is None else params.seed,
            max_tokens=min(params.max_tokens, max(self.sizes.longest - len(seq.tokens), 1)),
            end_tokens=frozenset((*ends, *params.stop_token_ids)),
            tokenizer=self.text.tokenizer,
            keep=keep,
        )
