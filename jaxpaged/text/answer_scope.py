"""Keeps a request's stops and its constraint off the reasoning, and a constraint off the calls.

Two kinds of rule act on the whole reply all the same: one that names a marker of reasoning, which
must be meant for it, and a stop at a special token, which ends a turn wherever it comes.
"""

from typing import TYPE_CHECKING

from jaxpaged.sampling.chat_matcher import ChatMarkers, Reasoning
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.sampling.state import Sample
from jaxpaged.text.call_openers import calls_of
from jaxpaged.text.reasoning_splitter import ReasoningSplitter
from jaxpaged.text.tokenizer import Tokenizer, is_special

if TYPE_CHECKING:
    from jaxpaged.text.chat import Chat


class AnswerScope:
    """Shared by the samples of a request."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, chat: "Chat", params: SamplingParams) -> "AnswerScope | None":
        """None where there is nothing to keep apart."""
        has_stops = chat.format.reasoning and (params.stop or params.stop_token_ids)
        return cls(tokenizer, chat, params) if has_stops or params.constrained else None

    def __init__(self, tokenizer: Tokenizer, chat: "Chat", params: SamplingParams) -> None:
        self._chat = chat
        self.stops_in_reasoning = tuple(
            x for x in params.stop if self._names_reasoning(x) or is_special(tokenizer, x)
        )
        names = {x: tokenizer.decode([x], skip_special_tokens=False) for x in params.stop_token_ids}
        markers = {x for x, name in names.items() if self._names_reasoning(name)}
        self._plain_ends = {
            x: name
            for x, name in names.items()
            if tokenizer.has_text(x) and x not in markers and x != tokenizer.eos_token_id
        }
        # A reply that stopped at a marker would neither conform nor have a call.
        markers |= {x for x, name in names.items() if name in chat.format.markers}
        passing = frozenset({*self._plain_ends, *markers})
        self._markers = self._find_markers(params, passing) if params.constrained else None

    def apply(self, sample: Sample) -> ReasoningSplitter | None:
        """Prepares a sample that has no token yet. Returns the splitter that its detokenizer needs."""
        if self._markers:
            sample.allow(self._markers)
        chat, ends, params = self._chat, self._plain_ends, sample.params
        if params.constrained or not (chat.format.reasoning and (params.stop or ends)):
            return None
        opener = chat.format.reasoning.opener
        splitter = ReasoningSplitter(chat.parser(sample.index, params), opener, chat.may_reason)
        sample.passes = lambda token: token in ends and splitter.precedes_answer(ends[token])
        return splitter

    def _names_reasoning(self, text: str) -> bool:
        form = self._chat.format.reasoning
        return form is not None and form.is_named_in(text)

    def _find_markers(self, params: SamplingParams, passing: frozenset[int]) -> ChatMarkers | None:
        chat, form, reasoning = self._chat, self._chat.format.reasoning, None
        spelled = "\n".join([(params.regex or "").replace("\\", ""), *(params.choices or ())])
        calls = calls_of(chat, params, f"{spelled} {params.json_schema or ''}")
        if form and chat.may_reason and not form.is_named_in(spelled):
            written = chat.opening.encode() if chat.is_reasoning else None
            reasoning = ReasoningMarkers(form.opener.encode(), form.closer.encode(), written)
            if calls and chat.format.calls and chat.format.call_ends_reasoning:
                reasoning = reasoning._replace(call_opener=chat.format.calls.opener.encode())
        return ChatMarkers(reasoning, calls, passing) if reasoning or calls else None
