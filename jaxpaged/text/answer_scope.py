"""Limits a request's stops and its constraint to the answer, apart from reasoning and calls.

They still act on the whole reply if they spell a marker of reasoning, as does a stop at a special
token, which ends a turn.
"""

import codecs
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxpaged.sampling.chat_matcher import ChatMarkers
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.sampling.state import Sample
from jaxpaged.text import harmony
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
        reasoning = chat.format.reasoning
        is_marker = reasoning.is_named_in if reasoning else lambda text: False
        self.stops_in_reasoning = [
            x for x in params.stop if is_marker(x) or is_special(tokenizer, x)
        ]
        names = {x: tokenizer.decode([x], skip_special_tokens=False) for x in params.stop_token_ids}
        markers = {x for x, name in names.items() if is_marker(name)}
        self._text_stop_ids = {
            x: name
            for x, name in names.items()
            if tokenizer.has_text(x) and x not in markers and x != tokenizer.eos_token_id
        }
        # A reply that stopped at a marker would neither conform nor have a call.
        markers |= {x for x, name in names.items() if name in chat.format.markers}
        ignored_ends = frozenset({*self._text_stop_ids, *markers})
        self._markers = _markers(chat, params, ignored_ends) if params.constrained else None

    def apply(self, sample: Sample) -> ReasoningSplitter | None:
        """Prepares a sample that has no token yet. Returns the splitter for its text, if any."""
        if self._markers:
            sample.markers, sample.in_answer = self._markers, False
        chat, ends, params = self._chat, self._text_stop_ids, sample.params
        if params.constrained or not (chat.format.reasoning and (params.stop or ends)):
            return None
        opener = chat.format.reasoning.opener
        splitter = ReasoningSplitter(chat.parser(sample.index, params), opener, chat.may_reason)
        sample.ignores_end = lambda token: token in ends and splitter.precedes_answer(ends[token])
        return splitter


def _markers(chat: "Chat", params: SamplingParams, ends: frozenset[int]) -> ChatMarkers | None:
    """Returns what may escape the constraint, which has first claim on any marker it spells."""

    def new_reader() -> Callable[[bytes], bool]:
        # It has a parser of its own, since the next draw cannot wait for the reply's text.
        parser, decoder = chat.parser(0, params), codecs.getincrementaldecoder("utf-8")("replace")

        def read(piece: bytes) -> bool:
            parser.push(decoder.decode(piece))
            return parser.may_end_in_call

        return read

    (reasoning, calls), markers = chat.format, ChatMarkers(ignored_ends=ends)
    spelled = "\n".join([(params.regex or "").replace("\\", ""), *(params.choices or ())])
    if reasoning and chat.may_reason and not reasoning.is_named_in(spelled):
        markers = markers._replace(
            opener=reasoning.opener.encode(),
            closer=reasoning.closer.encode(),
            written=chat.opening.encode() if chat.is_reasoning else None,
        )
    if chat.format.is_harmony:
        reader = new_reader if chat.may_call(params) else None
        return _with_headers(markers, chat.opening, reader) if markers.opener else None
    if not (calls and chat.may_call(params)):
        return markers if markers.opener else None
    by_name = {calls.opener: [calls.opener.encode()]}
    for key in ("arguments", "parameters"):
        by_name[f'"{key}"'] = [x for name in chat.functions for x in _bare_openers(name, key)]
    spelled += f" {params.json_schema or ''}"
    return markers._replace(
        call_openers=tuple(x for openers in by_name.values() for x in openers),
        closing_call=calls.opener.encode() if chat.format.call_ends_reasoning else b"",
        answer_first=frozenset(x for name in by_name if name in spelled for x in by_name[name]),
        new_reader=new_reader,
    )


def _with_headers(
    markers: ChatMarkers, opening: str, new_reader: Callable[[], Callable[[bytes], bool]] | None
) -> ChatMarkers:
    """Returns the markers of a harmony reply. With no reader, it may not call."""
    return markers._replace(
        written=markers.written if harmony.ANALYSIS in opening else None,
        call_openers=tuple(map(str.encode, harmony.CALL_OPENERS)) if new_reader else (),
        new_reader=new_reader,
        answer_headers=tuple(map(str.encode, harmony.ANSWER_HEADERS)),
        after_closer=harmony.ASSISTANT.encode(),
        not_in_reasoning=tuple(x.encode() for x in harmony.TOKENS if x != harmony.END),
    )


def _bare_openers(name: str, key: str) -> list[bytes]:
    """Returns the ways to write ``{"name": "f", "arguments"``, which shows JSON to be a call."""
    calls = ({"name": name, key: 0}, {"type": "function", "name": name, key: 0})
    texts = (json.dumps(x, ensure_ascii=False, **style) for x in calls for style in _JSON_LAYOUTS)
    return [text.rpartition(":")[0].encode(errors="replace") for text in texts]
