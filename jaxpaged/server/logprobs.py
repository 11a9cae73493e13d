"""Log-probabilities in the shapes of OpenAI's two routes, and in vLLM's for a prompt."""

import functools
from collections.abc import Iterator
from typing import Any

from jaxpaged.api.outputs import CompletionOutput, RequestOutput
from jaxpaged.text.messages import Json
from jaxpaged.text.stream import TextStream
from jaxpaged.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks.
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

Top = dict[int, float]


class Logprobs:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.token_bytes = functools.cache(tokenizer.token_bytes)

    def name(self, token: int) -> str:
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def by_name(self, top: Top) -> dict[str, float]:
        """Of two ids with one name, the likelier counts."""
        named: dict[str, float] = {}
        for token, logprob in _ranked(top):
            named.setdefault(self.name(token), max(logprob, _FLOOR))
        return named

    def of_chat(self, output: CompletionOutput) -> Json:
        content = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*x) for x in top.items()]}
            for token, logprob, top in _steps(output)
        ]
        return {"content": content}

    def of_prompt(self, result: RequestOutput, count: int) -> list[Json | None]:
        """A token's rank is known only among the ``count`` likeliest."""

        def entries(token: int, top: Top) -> Json:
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


class Columns:
    """One completion's log-probabilities, which may come in parts, with offsets into its text."""

    def __init__(self, logprobs: Logprobs, count: int, reply: TextStream) -> None:
        self._logprobs, self._count, self._reply = logprobs, count, reply
        self._offset = 0
        self._rows: list[tuple[Any, ...]] = []

    def add_prompt(self, result: RequestOutput, text: str) -> None:
        tokenizer = self._logprobs.tokenizer
        stream = tokenizer.stream(skip_special_tokens=False)
        for token, top in zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True):
            piece = stream.push(token)
            # A special token may not be in the text, as the BOS that the tokenizer added is not.
            if not (text.startswith(piece, self._offset) or tokenizer.decode([token])):
                piece = ""
            self._add(token, None if top is None else top[token], top or {}, piece)
            self._offset = min(self._offset, len(text))
        self._offset = len(text)

    def add_reply(self, output: CompletionOutput) -> None:
        for token, logprob, top in _steps(output):
            self._add(token, logprob, top, self._reply.push(token))

    def take(self) -> Json:
        rows, self._rows = self._rows, []
        return {name: [row[index] for row in rows] for index, name in enumerate(_COLUMNS)}

    def _add(self, token: int, logprob: float | None, top: Top, piece: str) -> None:
        name = self._logprobs.name(token)
        # The piece also has the text of any bytes before it that made no character.
        offset = self._offset + (len(piece) - len(name) if piece.endswith(name) else 0)
        self._offset += len(piece)
        if logprob is None:
            self._rows.append((name, None, None, offset))
            return
        named = self._logprobs.by_name(dict(_ranked(top)[: self._count]) | {token: logprob})
        self._rows.append((name, max(logprob, _FLOOR), named, offset))


def _ranked(top: Top) -> list[tuple[int, float]]:
    return sorted(top.items(), key=lambda item: -item[1])


def _steps(output: CompletionOutput) -> Iterator[tuple[int, float, Top]]:
    return zip(output.token_ids, output.logprobs, output.top_logprobs or (), strict=True)
