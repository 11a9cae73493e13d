"""Keeps a request's stops and its constraint off the reasoning of its replies.

Two kinds of rule act on the whole reply all the same: one that names a marker of reasoning, which
must be meant for it, and a stop at a special token, which ends a turn wherever it comes.
"""

from typing import TYPE_CHECKING

from jaxpaged.sampling.params import SamplingParams
from jaxpaged.sampling.reasoning import Reasoning
from jaxpaged.sampling.sample import Sample
from jaxpaged.text.answer import AnswerFinder
from jaxpaged.text.formats import ReasoningFormat
from jaxpaged.text.tokenizer import Tokenizer, is_special

if TYPE_CHECKING:
    from jaxpaged.text.chat import Chat


class AnswerRules:
    """Shared by the samples of a request."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, chat: "Chat", params: SamplingParams) -> "AnswerRules | None":
        """None where there is nothing to keep apart."""
        form = chat.format.reasoning
        if form is None or not (params.stop or params.stop_token_ids or params.constrained):
            return None
        return cls(tokenizer, chat, form, params)

    def __init__(
        self, tokenizer: Tokenizer, chat: "Chat", form: ReasoningFormat, params: SamplingParams
    ) -> None:
        self._chat, self._form = chat, form
        self.stops_in_reasoning = tuple(
            x for x in params.stop if form.is_named_in(x) or is_special(tokenizer, x)
        )
        names = {x: tokenizer.decode([x], skip_special_tokens=False) for x in params.stop_token_ids}
        markers = {x for x, name in names.items() if form.is_named_in(name)}
        self._plain_ends = {
            x: name
            for x, name in names.items()
            if tokenizer.has_text(x) and x not in markers and x != tokenizer.eos_token_id
        }
        self._reasoning = None
        spelled = [(params.regex or "").replace("\\", ""), *(params.choices or ())]
        if params.constrained and chat.may_reason and not any(map(form.is_named_in, spelled)):
            written = chat.opening if chat.is_reasoning else None
            # A reply that stopped at a marker would not conform.
            passing = frozenset({*self._plain_ends, *markers})
            self._reasoning = Reasoning(form.opener, form.closer, written, passing)

    def apply(self, sample: Sample) -> AnswerFinder | None:
        """Prepares a sample that has no token yet. Returns the finder that its transcript needs."""
        if self._reasoning:
            sample.allow_reasoning(self._reasoning)
        if sample.params.constrained or not (sample.params.stop or self._plain_ends):
            return None
        chat, ends = self._chat, self._plain_ends
        finder = AnswerFinder(chat.parser(sample.index), self._form.opener, chat.may_reason)
        sample.passes = lambda token: token in ends and finder.precedes_answer(ends[token])
        return finder
