"""How a constrained reply may start its tool calls, and when it has made one."""

import codecs
import itertools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxpaged.sampling.chat_matcher import CallMarkers
from jaxpaged.sampling.params import SamplingParams

if TYPE_CHECKING:
    from jaxpaged.text.chat import Chat

_LAYOUTS: tuple[dict[str, Any], ...] = (
    {},
    {"separators": (",", ":")},
    {"indent": 2},
    {"indent": 4},
)


def calls_of(chat: "Chat", params: SamplingParams, spelled: str) -> CallMarkers | None:
    """``spelled`` is the text of the constraint. An opener that it names is meant for an answer."""
    if not (chat.format.calls and chat.may_call(params)):
        return None
    by_sign = {chat.format.calls.opener: [chat.format.calls.opener.encode()]}
    for key in ("arguments", "parameters"):
        by_sign[f'"{key}"'] = [x for name in chat.functions for x in _bare_openers(name, key)]
    yielding = frozenset(x for sign in by_sign if sign in spelled for x in by_sign[sign])

    def new_reader() -> Callable[[bytes], bool]:
        # It has a parser of its own, since the next draw cannot wait for the reply's text.
        parser, decoder = chat.parser(0, params), codecs.getincrementaldecoder("utf-8")("replace")

        def read(piece: bytes) -> bool:
            parser.push(decoder.decode(piece))
            return parser.has_call

        return read

    return CallMarkers(tuple(itertools.chain(*by_sign.values())), yielding, new_reader)


def _bare_openers(name: str, key: str) -> list[bytes]:
    """A call in plain JSON, up to where it shows that it is one: ``{"name": "f", "arguments"``."""
    calls = ({"name": name, key: 0}, {"type": "function", "name": name, key: 0})
    texts = (json.dumps(x, ensure_ascii=False, **layout) for x in calls for layout in _LAYOUTS)
    return [text.rpartition(":")[0].encode(errors="replace") for text in texts]
