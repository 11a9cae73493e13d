"""Limits a request's stops and its constraint to the answer, apart from reasoning and calls.

Two kinds still act on the whole reply. One that names a marker of reasoning must be meant for it,
and a stop at a special token ends a turn wherever it comes.
"""

import codecs
import itertools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxpaged.sampling.chat_matcher import CallMarkers, ChatMarkers, ReasoningMarkers
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.sampling.state import Sample
from jaxpaged.text.reasoning_splitter import ReasoningSplitter
from jaxpaged.text.tokenizer import Tokenizer, is_special

if TYPE_CHECKING:
    from jaxpaged.text.chat import Chat

_JSON_LAYOUTS: list[dict[str, Any]] = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}]


class AnswerScope:
    """Where a request's stops and constraint apply. Its samples share one."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, chat: "Chat", params: SamplingParams) -> "AnswerScope | None":
        """Returns None if there is no constraint, and no stop that reasoning could trigger."""
        has_stops = chat.format.reasoning and (params.stop or params.stop_token_ids)
        return cls(tokenizer, chat, params) if has_stops or params.constrained else None

    def __init__(self, tokenizer: Tokenizer, chat: "Chat", params: SamplingParams) -> None:
        self._chat = chat
        self.stops_in_reasoning = tuple(
            x for x in params.stop if self._names_reasoning(x) or is_special(tokenizer, x)
        )
        names = {x: tokenizer.decode([x], skip_special_tokens=False) for x in params.stop_token_ids}
        markers = {x for x, name in names.items() if self._names_reasoning(name)}
        self._text_stop_ids = {
            x: name
            for x, name in names.items()
            if tokenizer.has_text(x) and x not in markers and x != tokenizer.eos_token_id
        }
        # A reply that stopped at a marker would neither conform nor have a call.
        markers |= {x for x, name in names.items() if name in chat.format.markers}
        ignored_ends = frozenset({*self._text_stop_ids, *markers})
        self._markers = self._find_markers(params, ignored_ends) if params.constrained else None

    def apply(self, sample: Sample) -> ReasoningSplitter | None:
        """Prepares a sample that has no token yet. Returns the splitter for its text, if any."""
        if self._markers:
            sample.constrain_only_answer(self._markers)
        chat, ends, params = self._chat, self._text_stop_ids, sample.params
        if params.constrained or not (chat.format.reasoning and (params.stop or ends)):
            return None
        opener = chat.format.reasoning.opener
        splitter = ReasoningSplitter(chat.parser(sample.index, params), opener, chat.may_reason)
        sample.ignores_end = lambda token: token in ends and splitter.precedes_answer(ends[token])
        return splitter

    def _names_reasoning(self, text: str) -> bool:
        form = self._chat.format.reasoning
        return form is not None and form.is_named_in(text)

    def _find_markers(
        self, params: SamplingParams, ignored_ends: frozenset[int]
    ) -> ChatMarkers | None:
        chat, form, reasoning = self._chat, self._chat.format.reasoning, None
        constraint = "\n".join([(params.regex or "").replace("\\", ""), *(params.choices or ())])
        calls = _call_markers(chat, params, f"{constraint} {params.json_schema or ''}")
        if form and chat.may_reason and not form.is_named_in(constraint):
            written = chat.opening.encode() if chat.is_reasoning else None
            opener, closer = form.opener.encode(), form.closer.encode()
            reasoning = ReasoningMarkers(opener=opener, closer=closer, written=written)
            if calls and chat.format.calls and chat.format.call_ends_reasoning:
                reasoning = reasoning._replace(call_opener=chat.format.calls.opener.encode())
        markers = ChatMarkers(reasoning=reasoning, calls=calls, ignored_ends=ignored_ends)
        return markers if reasoning or calls else None


def _call_markers(chat: "Chat", params: SamplingParams, constraint: str) -> CallMarkers | None:
    """Returns how a call may start. The answer has first claim on what ``constraint`` spells."""
    if not (chat.format.calls and chat.may_call(params)):
        return None
    by_name = {chat.format.calls.opener: [chat.format.calls.opener.encode()]}
    for key in ("arguments", "parameters"):
        by_name[f'"{key}"'] = [x for name in chat.functions for x in _bare_openers(name, key)]
    answer_first = frozenset(x for name in by_name if name in constraint for x in by_name[name])

    def new_reader() -> Callable[[bytes], bool]:
        # It has a parser of its own, since the next draw cannot wait for the reply's text.
        parser, decoder = chat.parser(0, params), codecs.getincrementaldecoder("utf-8")("replace")

        def read(piece: bytes) -> bool:
            parser.push(decoder.decode(piece))
            return parser.has_call

        return read

    openers = tuple(itertools.chain(*by_name.values()))
    return CallMarkers(openers=openers, answer_first=answer_first, new_reader=new_reader)


def _bare_openers(name: str, key: str) -> list[bytes]:
    """Returns the ways to write ``{"name": "f", "arguments"``, which shows JSON to be a call."""
    calls = ({"name": name, key: 0}, {"type": "function", "name": name, key: 0})
    texts = (json.dumps(x, ensure_ascii=False, **style) for x in calls for style in _JSON_LAYOUTS)
    return [text.rpartition(":")[0].encode(errors="replace") for text in texts]
