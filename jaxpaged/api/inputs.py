"""Checks what users pass, and turns it into requests, before any page is taken."""

import dataclasses
import functools
import numbers
import random
import secrets
from collections import abc
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpaged import validate
from jaxpaged.cache.compression.given import checked_score
from jaxpaged.cache.past.paged import PagedPast
from jaxpaged.device.sharding import from_each_host
from jaxpaged.engine import (
    IN_PAST,
    Engine,
    History,
    NextTurn,
    Outcome,
    Request,
    Sequence,
    all_reads,
)
from jaxpaged.errors import OutOfPages
from jaxpaged.models.text import TextAssets
from jaxpaged.sampling.grammar import Grammar, GrammarCompiler
from jaxpaged.sampling.params import CONSTRAINTS, SamplingParams
from jaxpaged.sampling.state import Sample
from jaxpaged.text.messages import ChatOptions, is_conversation
from jaxpaged.text.tokenizer import Tokenizer, count_past, encode_rendered, render

if TYPE_CHECKING:
    from jaxpaged.text.chat import Chat

_NEXT_TURN = {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}
Tokens = str | abc.Sequence[int] | np.ndarray | jax.Array


@dataclasses.dataclass(frozen=True)
class Question:
    """A prompt whose reply will be graded, so that the method must act before its last token."""

    token_ids: list[int]
    chat: "Chat | None" = None  # If a chat template made it.


def check_edits_apply(context: Sequence, result: str) -> None:
    """Raises if no token followed a context's last edit, which ``result`` would then ignore."""
    history = context.history
    changes = [history.sparse_from, *(edit.length for edit in history.edits)]
    if any(at is not None and at >= len(context.token_ids) - 1 for at in changes):
        raise ValueError(
            f"no token of this context was predicted after its last edit, so {result} would "
            "be the baseline's: extend it first, or use loglikelihood"
        )


def check_follows_past(context: Sequence) -> None:
    """Raises for a context of a past alone, since edits and scores act after a token."""
    if context.is_empty and context.history.past:
        raise ValueError("this context has only its past: extend it by a token first")


def listed(prompts: Any) -> list[Any]:
    """Returns one prompt or several as a list."""
    if isinstance(prompts, np.ndarray | jax.Array):
        return list(np.asarray(prompts)) if prompts.ndim == 2 else [prompts]
    if not isinstance(prompts, list | tuple) or not prompts:
        return [prompts]
    is_id = isinstance(prompts[0], numbers.Number) or getattr(prompts[0], "ndim", 1) == 0
    return [prompts] if is_id else list(prompts)


def names(noun: str, count: int) -> list[str]:
    """Returns what to call each of ``count`` items in an error message."""
    return [f"the {noun}"] if count == 1 else [f"{noun} {index}" for index in range(count)]


def replacing(context: Sequence, token_ids: list[int], **options: Any) -> Request:
    """Returns the request that makes a context hold these tokens, and the edits that they reach."""
    history = context.history.until(len(token_ids))
    return Request(
        token_ids=token_ids, history=history, context=context, outcome=Outcome.REPLACE, **options
    )


def seed_source(mesh: Mesh | None) -> random.Random:
    """Returns a source of seeds for requests with none: new in each run, and equal on each host."""
    entropy = np.frombuffer(secrets.token_bytes(16), np.uint8)
    return random.Random(from_each_host(entropy, mesh)[0].tobytes())


@dataclasses.dataclass
class Inputs:
    """Turns users' arguments into requests. In each method, ``what`` names the input in errors."""

    text: TextAssets
    engine: Engine
    seeds: random.Random

    def __post_init__(self) -> None:
        self.sizes = self.engine.sizes
        # Not at first use, when two threads could each make one.
        self._grammars: GrammarCompiler | None = None
        # An id that the model lacks is never drawn anyway.
        suppressed = self.text.sampling_defaults.get("suppress_tokens", ())
        self._suppressed = [x for x in suppressed if x < self.sizes.memory.spec.vocab_size]
        if self.text.tokenizer is not None:
            definition, vocab_size = (
                self.text.tokenizer.definition,
                self.sizes.memory.spec.vocab_size,
            )
            self._grammars = GrammarCompiler(definition, vocab_size, self.text.end_tokens)

    @property
    def tokenizer(self) -> Tokenizer:
        if self.text.tokenizer is None:
            raise ValueError("this model has no tokenizer, so it works on lists of token ids alone")
        return self.text.tokenizer

    def rendered(self, what: str, prompt: Any, options: ChatOptions) -> tuple[Any, "Chat | None"]:
        """Returns a conversation's ids and rendering, or any other prompt as it is."""
        if isinstance(prompt, Question):
            return prompt, prompt.chat
        if not is_conversation(prompt):
            options.check_unused(what)
            return prompt, None
        return self.conversation(what, prompt, options)

    def conversation(
        self, what: str, messages: Any, options: ChatOptions
    ) -> tuple[list[int], "Chat"]:
        chat = render(
            self.tokenizer, messages, options, functools.partial(self._check_may_fit, what)
        )
        self._check_may_fit(what, chat.text)
        ids = encode_rendered(self.tokenizer, chat.text)
        if self.sizes.memory.releases and not options.continues:
            turn_start = self._next_turn_keeps(ids, messages, options)
            chat = dataclasses.replace(chat, turn_start=turn_start)
        return ids, chat

    def _next_turn_keeps(self, ids: list[int], messages: Any, options: ChatOptions) -> int:
        """Returns how many of a chat's ids begin its next turn, whose template may drop some."""
        try:
            later = render(self.tokenizer, [*messages, *_NEXT_TURN], options).text
        except ValueError:  # The template allows no such turn, so there is none to prepare for.
            return len(ids)
        pairs = enumerate(zip(ids, encode_rendered(self.tokenizer, later), strict=False))
        return next((nth for nth, (ours, theirs) in pairs if ours != theirs), len(ids))

    def ids(self, what: str, tokens: Any, extending: Sequence | None = None) -> list[int]:
        """Returns the checked ids of text, ids or a context, which may extend a context."""
        if isinstance(tokens, Sequence):
            if tokens.is_empty:
                raise ValueError(f"{what} is an empty context: extend it first")
            return tokens.token_ids
        after = len(extending.token_ids) if extending else 0
        dropped = extending.history.dropped if extending else 0
        whole = f"with {what}, the context" if after else what
        whole += ", counting its past," if extending and extending.history.past else ""
        if isinstance(tokens, str) and tokens:
            self._check_may_fit(whole, tokens, after, dropped)
        if isinstance(tokens, str) and after:
            tokens = self.tokenizer.encode_continuation(tokens)
        elif isinstance(tokens, str):
            tokens = self.tokenizer.encode(tokens) if tokens else []
        ids = self._known_ids(what, tokens)
        self.sizes.check_fits(whole, after + len(ids), dropped)
        return ids

    def continuation(
        self, what: str, tokens: Any, after: int, context: Sequence | None = None
    ) -> list[int]:
        """Returns the ids to score ``after`` that many tokens. The last needs no page."""
        whole = f"with its continuation, {what}"
        dropped = context.history.dropped if context else 0
        if isinstance(tokens, str):
            self._check_may_fit(whole, tokens, after - 1, dropped)
            tokens = self.tokenizer.encode_continuation(tokens)
        ids = self._known_ids(f"the continuation of {what}", tokens)
        self.sizes.check_fits(whole, after + len(ids) - 1, dropped)
        return ids

    def probe(self, tokens: Any) -> list[int]:
        """Returns the checked ids of a probe, whose length the engine checks."""
        if isinstance(tokens, str):
            self._check_may_fit("the probe", tokens)
            tokens = self.tokenizer.encode_continuation(tokens)
        return self._known_ids("the probe", tokens)

    def long_text(self, text: Any) -> tuple[list[int], list[int]]:
        """Returns the ids of a text of any length, and the BOS that it got, if any."""
        ids = self._known_ids(
            "the text", self.tokenizer.encode(text) if isinstance(text, str) else text
        )
        if len(ids) < 2:
            raise ValueError("a perplexity needs two tokens or more")
        has_bos = isinstance(text, str) and ids[0] == self.tokenizer.bos_token_id
        return ids, ids[:1] if has_bos else []

    def default_params(self, **changes: Any) -> SamplingParams:
        defaults = dict(self.text.sampling_defaults)
        defaults["suppress_tokens"] = self._suppressed or None
        # The checkpoint's own must not clash with the model, or with what the user asks for.
        if self.text.tokenizer is None or any(changes.get(x) is not None for x in CONSTRAINTS):
            defaults.pop("stop", None)
        if biases := defaults.get("logit_bias"):
            size = self.sizes.memory.spec.vocab_size
            defaults["logit_bias"] = {token: x for token, x in biases.items() if token < size}
        most = (defaults | changes).get("max_tokens", SamplingParams.max_tokens)
        if "min_tokens" in defaults and isinstance(most, numbers.Integral):
            defaults["min_tokens"] = min(defaults["min_tokens"], most)
        return SamplingParams(**defaults | changes)

    def params(self, params: Any, salt: str | None = None) -> SamplingParams:
        """Checks sampling parameters, and fills in what they leave to the checkpoint."""
        params = self.default_params() if params is None else params
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, not {type(params).__name__}")
        if params.stop and self.text.tokenizer is None:
            raise ValueError("stop strings need a tokenizer: use stop_token_ids with this model")
        if params.prompt_logprobs is not None:
            self.check_policy_applies("a prompt's log-probabilities")
        if params.suppress_tokens is None and self._suppressed:
            params = dataclasses.replace(params, suppress_tokens=self._suppressed)
        params = self.engine.check_params(params)
        self._grammar(params, salt)
        return params

    def check_policy_applies(self, result: str) -> None:
        """Raises if the engine's method acts only after a prompt, which ``result`` would ignore."""
        if self.engine.acts_after_prompt:
            raise ValueError(
                f"this LLM's policy acts only after a prompt, so {result} would be the "
                "baseline's: use loglikelihood, `jaxpaged eval`, or a TopTokens with an interval"
            )

    def to_generate(
        self,
        what: str,
        prompt: Any,
        params: SamplingParams,
        outcome: Outcome = Outcome.CACHE,
        salt: str | None = None,
        chat: "Chat | None" = None,
    ) -> Request:
        """Returns the request for text, ids, a context or a ``Question``."""
        if isinstance(prompt, Question):
            token_ids = self.ids(what, prompt.token_ids)
            history = self.history_to_evaluate(token_ids)
        else:
            token_ids = self.ids(what, prompt)
            history = self.history(prompt, token_ids)
        if outcome is not Outcome.CACHE and params.max_tokens:
            self.sizes.check_fits(
                f"with one token more, {what}", len(token_ids) + 1, history.dropped
            )
        room = self.sizes.longest_without(history.dropped) - len(token_ids)
        ends = () if params.ignore_eos else self.text.end_tokens
        sample = functools.partial(
            Sample,
            params,
            prompt_ids=token_ids[history.start :] if history.past else token_ids,
            start=history.start,
            seed=self.seeds.getrandbits(64) if params.seed is None else params.seed,
            max_tokens=min(params.max_tokens, max(room, 1)),
            end_tokens=frozenset((*ends, *params.stop_token_ids)),
            grammar=self._grammar(params, salt),
        )
        if (scored := params.prompt_logprobs is not None) and isinstance(prompt, Sequence):
            check_edits_apply(prompt, "its log-probabilities")
        return Request(
            token_ids=token_ids,
            history=history,
            context=prompt if isinstance(prompt, Sequence) else None,
            samples=[sample(index=params.first_sample + index) for index in range(params.n)],
            outcome=outcome,
            next_turn=NextTurn(chat.turn_start, bool(chat.functions))
            if chat and 0 < chat.turn_start < len(token_ids)
            else None,
            salt=salt,
            logit_positions=range(history.start, len(token_ids) - 1) if scored else range(0),
            scored=scored,
            top_scores=params.prompt_logprobs,
        )

    def to_score(self, what: str, prompt: Any) -> Request:
        token_ids = self.ids(what, prompt)
        history = self.history(prompt, token_ids)
        logit_positions = range(history.start, len(token_ids) - 1)
        if isinstance(prompt, Sequence):
            check_edits_apply(prompt, "its scores")
        else:
            self.check_policy_applies("a prompt's scores")
        return Request(
            token_ids=token_ids, history=history, logit_positions=logit_positions, scored=True
        )

    def to_open(
        self, what: str, prompt: Any, scores: Any = (), past: PagedPast | None = None
    ) -> Request:
        """Returns the request that opens a context, and records what these scores will read."""
        if past is None:
            token_ids = self.ids(what, prompt)
            history = self.history(prompt, token_ids)
        else:
            bare = Sequence([IN_PAST] * past.length, History(past=past))
            token_ids = bare.token_ids + self.ids(what, prompt, extending=bare)
            history = self.engine.prompt_history(token_ids, past)
        reads = all_reads(
            self.engine.scoring(token_ids, history, checked_score(score)).reads
            for score in (scores if isinstance(scores, list | tuple) else [scores])
        )
        return Request(token_ids=token_ids, history=history, outcome=Outcome.OPEN, observes=reads)

    def to_extend(self, what: str, context: Sequence, tokens: Any, all_logits: bool) -> Request:
        start = len(context.token_ids)
        token_ids = context.token_ids + self.ids(what, tokens, extending=context)
        logit_positions = range(start if all_logits else len(token_ids) - 1, len(token_ids))
        return replacing(context, token_ids, logit_positions=logit_positions)

    def history(self, prompt: Any, token_ids: list[int]) -> History:
        """Returns a context's own history, or the one that a new prompt gets."""
        if isinstance(prompt, Sequence):
            return prompt.history
        return self.engine.prompt_history(token_ids)

    def history_to_evaluate(self, token_ids: list[int]) -> History:
        """Returns a history whose prompt ends a token early, so the method affects its logits."""
        return self.engine.prompt_history(token_ids[:-1])

    def _known_ids(self, what: str, tokens: Any) -> list[int]:
        ids = validate.token_ids(what, tokens)
        if not len(ids):
            raise ValueError(f"{what} is empty: give it at least one token")
        validate.in_vocabulary(what, ids, self.sizes.memory.spec.vocab_size)
        return ids.tolist()

    def _check_may_fit(self, what: str, text: str, after: int = 0, dropped: int = 0) -> None:
        """Refuses a text that is far too long, without tokenising all of it."""
        if (least := count_past(self.tokenizer, text, self.sizes.max_len - after)) is None:
            return
        try:
            self.sizes.check_fits(what, after + least, dropped)
        except (ValueError, OutOfPages) as error:
            message = str(error).replace(f"{what} has ", f"{what} has over ", 1)
            raise type(error)(message) from None

    def _grammar(self, params: SamplingParams, salt: str | None) -> Grammar | None:
        if params.constrained and self._grammars is None:
            raise ValueError("json_schema, regex and choices need a model with a tokenizer")
        return self._grammars.compile(params, salt) if self._grammars else None
