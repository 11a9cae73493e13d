"""Turns one request's updates into text and outputs."""

from typing import TYPE_CHECKING, Annotated, cast

import numpy as np

from jaxpaged.api.outputs import CompletionOutput, RequestOutput
from jaxpaged.engine import Request, Update
from jaxpaged.sampling.state import Sample, Token
from jaxpaged.text.answer_scope import AnswerScope
from jaxpaged.text.detokenizer import Detokenizer
from jaxpaged.text.messages import Json
from jaxpaged.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxpaged.text.chat import Chat


class _Reply:
    """The tokens, text and message of one sample so far."""

    def __init__(
        self,
        sample: Sample,
        prompt_ids: list[int],
        tokenizer: Tokenizer | None,
        chat: "Chat | None",
        rules: AnswerScope | None,
    ) -> None:
        params = sample.params
        self._sample, self._tokenizer = sample, tokenizer
        self._parser = chat.parser(sample.index, params) if chat else None
        self._detokenizer = None
        if tokenizer is not None:
            stream = tokenizer.stream(prompt_ids, params.skip_special_tokens)
            on_final = self._parser.push if self._parser else None
            finder, early = (rules.apply(sample), rules.stops_in_reasoning) if rules else (None, ())
            self._detokenizer = Detokenizer(stream, params.stop, on_final, finder, early)
        self._awaits_grammar = params.constrained
        self._tokens: list[Token] = []
        self._num_taken = 0
        self._end_was_taken = False

    def push(self, token: Token) -> bool:
        """Adds a token, and returns whether it completed a stop string or the only allowed call."""
        sample, stopped = self._sample, False
        self._tokens.append(token)
        if self._detokenizer is None or self._tokenizer is None:
            return False
        if self._awaits_grammar and self._parser and sample.in_answer:
            self._awaits_grammar = False
            self._parser.begin_answer()
        if not sample.met_end_token:
            may_stop = len(self._tokens) > sample.params.min_tokens
            if sample.params.skip_special_tokens and not self._tokenizer.has_text(token.id):
                special = self._tokenizer.decode([token.id], skip_special_tokens=False)
                stopped = self._detokenizer.push_special(special, may_stop)
            else:
                stopped = self._detokenizer.push(token.id, may_stop)
        has_called = (
            not sample.params.parallel_tool_calls and self._parser and self._parser.has_call
        )
        if sample.finish_reason or has_called:
            stopped |= self._detokenizer.close() or bool(has_called)
        if self._parser and (stopped or sample.finish_reason):
            self._parser.close(sample.met_end_token)
        return stopped

    def whole(self) -> CompletionOutput:
        text = self._detokenizer.text if self._detokenizer else None
        message = self._parser.whole() if self._parser else None
        return self._output(text, message, self._tokens, with_end=True)

    def take(self) -> CompletionOutput:
        tokens, self._num_taken = self._tokens[self._num_taken :], len(self._tokens)
        text = self._detokenizer.take() if self._detokenizer else None
        message = self._parser.take() if self._parser else None
        output = self._output(text, message, tokens, not self._end_was_taken)
        self._end_was_taken = self._sample.finish_reason is not None
        return output

    def _output(
        self, text: str | None, message: Json | None, tokens: list[Token], with_end: bool
    ) -> CompletionOutput:
        has_top = self._sample.params.logprobs is not None
        return CompletionOutput(
            text,
            token_ids=[token.id for token in tokens],
            logprobs=[token.logprob for token in tokens],
            finish_reason=self._sample.finish_reason if with_end else None,
            top_logprobs=[cast(dict, token.top) for token in tokens] if has_top else None,
            message=message,
        )


class OutputProcessor:
    """Gathers a request's results. Make it before the request runs, as it sets up the samples."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer | None = None, chat: "Chat | None" = None
    ) -> None:
        self.request = request
        self.scores: list[Token] = []
        self.logits: list[Annotated[np.ndarray, "vocab"]] = []
        samples, rules = request.samples, None
        if samples and tokenizer and chat:
            rules = AnswerScope.of(tokenizer, chat, samples[0].params)
        # A copy, since the user may change this list.
        self._prompt_ids = prompt_ids = request.token_ids[request.history.start :]
        self._replies = [_Reply(x, prompt_ids, tokenizer, chat, rules) for x in samples]
        self._prompt_was_taken = False

    def record(self, update: Update) -> list[int]:
        """Takes in a step's results, and returns the samples that have reached a stop string."""
        self.scores += update.scores
        self.logits += update.logits
        return [index for index, token in update.tokens.items() if self._replies[index].push(token)]

    def whole(self) -> RequestOutput:
        return self._output([reply.whole() for reply in self._replies], with_prompt_logprobs=True)

    def take(self) -> RequestOutput | None:
        """Returns what is new since the last call, or None if nothing is."""
        if self.request.logit_positions or self.request.num_cached_tokens is None:
            return None
        gains = [reply.take() for reply in self._replies]
        if not any(gain.token_ids or gain.finish_reason for gain in gains):
            return None
        is_first, self._prompt_was_taken = not self._prompt_was_taken, True
        return self._output(gains, with_prompt_logprobs=is_first)

    def _output(self, outputs: list[CompletionOutput], with_prompt_logprobs: bool) -> RequestOutput:
        request, prompt_logprobs = self.request, None
        if with_prompt_logprobs and request.scored:
            prompt_logprobs = [None, *(score.top for score in self.scores)]
        cached = max((request.num_cached_tokens or 0) - request.history.start, 0)
        return RequestOutput(self._prompt_ids, cached, outputs, prompt_logprobs)
