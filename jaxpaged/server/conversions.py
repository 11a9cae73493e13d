"""``/tokenize`` and ``/detokenize``, in the shapes of both vLLM and llama.cpp."""

import json

from jaxpaged import validate
from jaxpaged.api.llm import LLM
from jaxpaged.errors import TooLong
from jaxpaged.server import protocol
from jaxpaged.server.limits import MAX_TOKENIZED
from jaxpaged.server.logprobs import Logprobs
from jaxpaged.server.orders import read_fields
from jaxpaged.text.messages import ChatOptions, Json
from jaxpaged.text.tokenizer import count_past, encode_rendered, render

_SOURCES = ("prompt", "messages", "content")  # The last is llama.cpp's.


class Conversions:
    """Each takes a request's body and gives JSON text. They are not for the event loop."""

    def __init__(self, llm: LLM, name: str, logprobs: Logprobs) -> None:
        self._llm, self._name, self._logprobs = llm, name, logprobs
        self._tokenizer, self._max_len = logprobs.tokenizer, llm.settings["max_len"]
        self._most = max(MAX_TOKENIZED, self._max_len)

    def tokenize(self, body: bytearray) -> str:
        """It goes past ``max_len``, so that a client can learn how much to cut."""
        fields = read_fields(body, self._name)
        with_names = _take_flag(fields, "return_token_strs", False)
        with_pieces = _take_flag(fields, "with_pieces", False)
        ids = self._ids(fields)
        self._check_count(len(ids))
        answer: Json = {"count": len(ids), "max_model_len": self._max_len}
        answer["tokens"] = [{"id": x, "piece": self._piece(x)} for x in ids] if with_pieces else ids
        answer["token_strs"] = list(map(self._logprobs.name, ids)) if with_names else None
        return json.dumps(answer)

    def detokenize(self, body: bytearray) -> str:
        fields = read_fields(body, self._name)
        ids = validate.sequence("tokens", fields.pop("tokens", None))
        _refuse_rest(fields)
        self._check_count(len(ids))
        if not all(type(x) is int for x in ids):
            raise TypeError("tokens must be a flat list of token ids")
        for extreme in (min(ids), max(ids)) if ids else ():
            self._llm.check([extreme])  # Or an id outside the vocabulary would just have no text.
        text = self._tokenizer.decode(ids, skip_special_tokens=False)
        return json.dumps({"prompt": text, "content": text})

    def _ids(self, fields: Json) -> list[int]:
        if len(sources := [name for name in _SOURCES if name in fields]) != 1:
            raise ValueError(f"this route needs just one of {', '.join(_SOURCES)}")
        [source] = sources
        if source == "messages":
            return self._chat_ids(fields)
        text = validate.text(source, fields.pop(source))
        add_special = _take_flag(fields, "add_special", source == "prompt")
        add_special = _take_flag(fields, "add_special_tokens", add_special)
        if not _take_flag(fields, "parse_special", True):
            raise ValueError("parse_special=false is not supported: leave it out")
        _refuse_rest(fields)
        self._check_start(text)
        return self._tokenizer.encode(text, add_special)

    def _chat_ids(self, fields: Json) -> list[int]:
        add_special = _take_flag(fields, "add_special_tokens", False)
        opens_turn = fields.get("add_generation_prompt") is not False
        for_reply = ("parallel_tool_calls", "tools", "tool_choice")
        unread = dict.fromkeys(for_reply if opens_turn else (*for_reply, "add_generation_prompt"))
        _, keywords = protocol.keywords(fields | unread)
        variables = keywords.get("chat_template_kwargs", {})
        options = ChatOptions.of(
            protocol.tool_choice(fields).shown,
            variables if opens_turn else variables | {"add_generation_prompt": False},
            keywords.get("continue_final_message", False),
        )
        chat = render(self._tokenizer, fields["messages"], options)
        self._check_start(chat.text)
        if add_special:
            return self._tokenizer.encode(chat.text)
        return encode_rendered(self._tokenizer, chat)

    def _check_start(self, text: str) -> None:
        self._check_count(count_past(self._tokenizer, text, self._most) or 0)

    def _check_count(self, count: int) -> None:
        if count > self._most:
            raise TooLong(f"that is over the limit of {self._most:,} tokens: split it")

    def _piece(self, token: int) -> str | list[int]:
        data = self._logprobs.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return list(data)


def _take_flag(fields: Json, name: str, default: bool) -> bool:
    return validate.flag(name, fields.pop(name, default))


def _refuse_rest(fields: Json) -> None:
    if rest := fields.keys() - {"model"}:
        raise ValueError(f"{min(rest):.80} is not supported on this route: leave it out")
