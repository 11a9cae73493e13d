"""Answers ``/tokenize`` and ``/detokenize``, in the shapes of both vLLM and llama.cpp."""

from jaxpaged.api.llm import LLM
from jaxpaged.errors import TooLong
from jaxpaged.server.logprobs import LogprobsFormatter
from jaxpaged.server.protocol import DetokenizeRequest, TokenizeChatRequest, TokenizeTextRequest
from jaxpaged.text.messages import ChatOptions, Json
from jaxpaged.text.tokenizer import count_past, encode_rendered, render

MAX_TOKENIZED = 2**20  # The tokens that either route handles, unless max_len is more.


class Tokenization:
    """The two routes. They go past ``max_len``, so that a client can learn how much to cut."""

    def __init__(self, llm: LLM, formatter: LogprobsFormatter) -> None:
        self._llm, self._formatter = llm, formatter
        self._tokenizer, self._max_len = formatter.tokenizer, llm.settings["max_len"]
        self._max_tokens = max(MAX_TOKENIZED, self._max_len)

    def tokenize(self, fields: Json) -> Json:
        if sum(fields.get(name) is not None for name in ("prompt", "messages", "content")) != 1:
            raise ValueError("this route needs just one of prompt, messages, content")
        body: TokenizeChatRequest | TokenizeTextRequest
        if fields.get("messages") is None:
            ids = self._encode_text(body := TokenizeTextRequest.parse(fields))
        else:
            ids = self._encode_chat(body := TokenizeChatRequest.parse(fields))
        self._check_count(len(ids))
        return {
            "count": len(ids),
            "max_model_len": self._max_len,
            "tokens": list(map(self._with_piece, ids)) if body.with_pieces else ids,
            "token_strs": list(map(self._formatter.name, ids)) if body.return_token_strs else None,
        }

    def detokenize(self, fields: Json) -> Json:
        ids = DetokenizeRequest.parse(fields).tokens
        self._check_count(len(ids))
        for extreme in (min(ids), max(ids)) if ids else ():
            self._llm.check([extreme])  # Or an id outside the vocabulary would just have no text.
        text = self._tokenizer.decode(ids, skip_special_tokens=False)
        return {"prompt": text, "content": text}

    def _encode_text(self, body: TokenizeTextRequest) -> list[int]:
        if not body.parse_special:
            raise ValueError("parse_special=false is not supported: leave it out")
        text = body.content if body.prompt is None else body.prompt
        self._check_text(text)
        switches = (body.add_special_tokens, body.add_special, body.prompt is not None)
        return self._tokenizer.encode(text, next(x for x in switches if x is not None))

    def _encode_chat(self, body: TokenizeChatRequest) -> list[int]:
        body.sampling_keywords()  # It refuses the combinations that a chat would.
        keywords = body.chat_keywords(may_force_calls=True)
        variables = keywords.get("chat_template_kwargs", {})
        if body.add_generation_prompt is False:
            variables = variables | {"add_generation_prompt": False}
        elif body.add_generation_prompt and body.continue_final_message:
            raise ValueError("add_generation_prompt and continue_final_message clash: give one")
        options = ChatOptions.of(
            keywords.get("tools"), variables, bool(body.continue_final_message)
        )
        chat = render(self._tokenizer, body.messages, options)
        self._check_text(chat.text)
        if body.add_special_tokens:
            return self._tokenizer.encode(chat.text)
        return encode_rendered(self._tokenizer, chat.text)

    def _check_text(self, text: str) -> None:
        """Refuses a text that is far too long, without tokenising all of it."""
        self._check_count(count_past(self._tokenizer, text, self._max_tokens) or 0)

    def _check_count(self, count: int) -> None:
        if count > self._max_tokens:
            raise TooLong(f"that is over the limit of {self._max_tokens:,} tokens: split it")

    def _with_piece(self, token: int) -> Json:
        data = self._formatter.token_bytes(token)
        try:
            return {"id": token, "piece": data.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(data)}
