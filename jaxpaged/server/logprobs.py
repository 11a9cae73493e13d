"""Formats log-probabilities as OpenAI's two routes do, and a prompt's as vLLM does."""

import functools
from collections.abc import Iterator
from typing import Any

from jaxpaged.api.outputs import CompletionOutput, RequestOutput
from jaxpaged.text.messages import Json
from jaxpaged.text.stream import TextStream
from jaxpaged.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks.
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

TopLogprobs = dict[int, float]


class LogprobsFormatter:
    """Names tokens, and formats the log-probabilities of chats and of prompts."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.token_bytes = functools.cache(tokenizer.token_bytes)

    def name(self, token: int) -> str:
        """Returns a token's text, or its escaped bytes if it is only part of a character."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def by_name(self, top: TopLogprobs) -> dict[str, float]:
        """Keys log-probabilities by name. Of two ids with one name, the likelier is kept."""
        named: dict[str, float] = {}
        for token, logprob in _ranked(top):
            named.setdefault(self.name(token), max(logprob, _FLOOR))
        return named

    def format_chat(self, output: CompletionOutput) -> Json:
        content = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*x) for x in top.items()]}
            for token, logprob, top in _steps(output)
        ]
        return {"content": content}

    def format_prompt(self, result: RequestOutput, count: int) -> list[Json | None]:
        """Returns ``prompt_logprobs``. Only the ``count`` likeliest tokens have a rank."""

        def entries(token: int, top: TopLogprobs) -> Json:
            ranks = {x: rank for rank, (x, _) in enumerate(_ranked(top)[:count], 1)}
            return {
                str(x): {
                    "logprob": max(top[x], _FLOOR),
                    "rank": ranks.get(x),
                    "decoded_token": self.name(x),
                }
                for x in (*ranks, token)
            }

        scored = zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True)
        return [None if top is None else entries(token, top) for token, top in scored]

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self.token_bytes(token))
        return {"token": self.name(token), "logprob": max(logprob, _FLOOR), "bytes": data}


class CompletionLogprobs:
    """Collects one completion's log-probabilities, with each token's offset into its text."""

    def __init__(self, formatter: LogprobsFormatter, count: int, reply: TextStream) -> None:
        self._formatter, self._count, self._reply = formatter, count, reply
        self._offset = 0
        self._rows: list[tuple[Any, ...]] = []

    def add_prompt(self, result: RequestOutput, text: str) -> None:
        tokenizer = self._formatter.tokenizer
        stream = tokenizer.stream(skip_special_tokens=False)
        for token, top in zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True):
            piece = stream.push(token)
            # A special token may not be in the text, as the BOS that the tokenizer added is not.
            if not (text.startswith(piece, self._offset) or tokenizer.decode([token])):
                piece = ""
            self._add(token, None if top is None else top[token], top or {}, piece)
            self._offset = min(self._offset, len(text))
        self._offset = len(text)

    def format(self, output: CompletionOutput) -> Json:
        """Returns OpenAI's four parallel lists for any unsent prompt, and then these tokens."""
        for token, logprob, top in _steps(output):
            self._add(token, logprob, top, self._reply.push(token))
        rows, self._rows = self._rows, []
        return {name: [row[index] for row in rows] for index, name in enumerate(_COLUMNS)}

    def _add(self, token: int, logprob: float | None, top: TopLogprobs, piece: str) -> None:
        name = self._formatter.name(token)
        # The piece also has the text of any bytes before it that made no character.
        offset = self._offset + (len(piece) - len(name) if piece.endswith(name) else 0)
        self._offset += len(piece)
        if logprob is None:
            self._rows.append((name, None, None, offset))
            return
        named = self._formatter.by_name(dict(_ranked(top)[: self._count]) | {token: logprob})
        self._rows.append((name, max(logprob, _FLOOR), named, offset))


def _ranked(top: TopLogprobs) -> list[tuple[int, float]]:
    return sorted(top.items(), key=lambda item: -item[1])


def _steps(output: CompletionOutput) -> Iterator[tuple[int, float, TopLogprobs]]:
    return zip(output.token_ids, output.logprobs, output.top_logprobs or (), strict=True)
