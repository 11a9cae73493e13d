"""The library's outputs as OpenAI's objects, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import Iterable
from typing import Any

from jaxpaged.api.outputs import CompletionOutput, RequestOutput
from jaxpaged.server.json_calls import CallReader
from jaxpaged.server.logprobs import Columns, Logprobs
from jaxpaged.server.orders import Order
from jaxpaged.text.messages import Json

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


def event(data: str) -> str:
    return f"data: {data}\n\n"


class _ChatChoice:
    """``part`` takes a whole reply, or each gain in turn."""

    def __init__(self, order: Order, logprobs: Logprobs) -> None:
        self._order, self._logprobs = order, logprobs
        self._has_begun, self._calls = False, 0
        self._reader = CallReader() if order.forces_calls else None

    def part(self, output: CompletionOutput) -> Json | None:
        order, reason = self._order, output.finish_reason
        gained = output.message or {}
        if self._reader:
            gained = gained | self._reader.read(gained["content"], is_last=reason is not None)
        message: Json = {} if self._has_begun else {"role": "assistant", "content": ""}
        self._has_begun = True
        message |= {name: gained[name] for name in ("content", "reasoning") if gained.get(name)}
        if calls := self._admitted(gained.get("tool_calls", [])):
            message["tool_calls"] = calls
            if not (order.stream or message["content"]):
                message["content"] = None
        logprobs = None if order.params.logprobs is None else self._logprobs.of_chat(output)
        if not (message or logprobs or reason):
            return None
        return {
            "delta" if order.stream else "message": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if self._calls and reason == "stop" else reason,
        }

    def _admitted(self, calls: list[Json]) -> list[Json]:
        if not self._order.params.parallel_tool_calls:  # Mistral writes several as one.
            calls = calls[: 1 - self._calls]
        if self._order.stream:
            calls = [call | {"index": index} for index, call in enumerate(calls, self._calls)]
        self._calls += len(calls)
        return calls


class _TextChoice:
    def __init__(
        self, order: Order, logprobs: Logprobs, first: RequestOutput, echo: str | None
    ) -> None:
        params, self._echo, self._columns = order.params, echo or "", None
        if params.logprobs is not None:
            reply = logprobs.tokenizer.stream(first.prompt_token_ids, params.skip_special_tokens)
            self._columns = Columns(logprobs, params.logprobs, reply)
            if echo is not None:
                self._columns.add_prompt(first, echo)

    def part(self, output: CompletionOutput) -> Json | None:
        text, self._echo, logprobs = self._echo + (output.text or ""), "", None
        if self._columns:
            self._columns.add_reply(output)
            logprobs = self._columns.take()
        if not (text or logprobs or output.finish_reason):
            return None
        return {"text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}


class Answer:
    """To one order. Sample ``i`` of prompt ``p`` is the choice ``p * n + i``."""

    def __init__(self, order: Order, model: str, logprobs: Logprobs) -> None:
        self._order, self._logprobs = order, logprobs
        self._choices: dict[int, _ChatChoice | _TextChoice] = {}
        prefix, kind = "cmpl", "text_completion"
        if order.is_chat:
            prefix, kind = "chatcmpl", "chat.completion" + (".chunk" if order.stream else "")
        name = f"{prefix}-{uuid.uuid4().hex}"
        self._head: Json = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        if order.include_usage:
            self._head["usage"] = None

    def whole(self, results: list[RequestOutput]) -> str:
        order, choices, extra = self._order, list[Json](), {}
        for prompt, result in enumerate(results):
            if (count := order.prompt_logprobs) is not None:
                extra = {"prompt_logprobs": self._logprobs.of_prompt(result, count)}
            parts = self._parts(prompt, [result])
            choices += parts if order.is_chat else [part | extra for part in parts]
        body = self._head | {"choices": choices, "usage": _usage(results)}
        return _encode(body | extra if order.is_chat else body)

    def events(self, gains: Iterable[tuple[int, RequestOutput]]) -> str:
        """One for each choice that has news, however many steps that took."""
        by_prompt: dict[int, list[RequestOutput]] = {}
        for prompt, gain in gains:
            by_prompt.setdefault(prompt, []).append(gain)
        parts = [part for each in by_prompt.items() for part in self._parts(*each)]
        return "".join([event(_encode(self._head | {"choices": [part]})) for part in parts])

    def last_events(self, results: list[RequestOutput]) -> str:
        usage = event(_encode(self._head | {"choices": [], "usage": _usage(results)}))
        return (usage if self._order.include_usage else "") + event("[DONE]")

    def _parts(self, prompt: int, gains: list[RequestOutput]) -> list[Json]:
        parts = []
        by_sample = zip(*(gain.outputs for gain in gains), strict=True)
        for index, outputs in enumerate(by_sample, prompt * self._order.params.n):
            output = outputs[0] if len(outputs) == 1 else _joined(outputs)
            if index not in self._choices:
                self._choices[index] = self._choice(prompt, gains[0])
            has_news = output.token_ids or output.finish_reason
            if has_news and (part := self._choices[index].part(output)):
                parts.append({"index": index, **part})
        return parts

    def _choice(self, prompt: int, first: RequestOutput) -> _ChatChoice | _TextChoice:
        order = self._order
        if order.is_chat:
            return _ChatChoice(order, self._logprobs)
        echo = None if order.echoes is None else order.echoes[prompt]
        return _TextChoice(order, self._logprobs, first, echo)


def _joined(outputs: tuple[CompletionOutput, ...]) -> CompletionOutput:
    messages = [x.message or {} for x in outputs]
    message: dict[str, Any] = {
        name: "".join(x.get(name, "") for x in messages) for name in ("content", "reasoning")
    }
    message["tool_calls"] = [call for x in messages for call in x.get("tool_calls", ())]
    return CompletionOutput(
        "".join(x.text or "" for x in outputs),
        token_ids=[token for x in outputs for token in x.token_ids],
        logprobs=[logprob for x in outputs for logprob in x.logprobs],
        finish_reason=next((x.finish_reason for x in outputs if x.finish_reason), None),
        top_logprobs=[top for x in outputs for top in x.top_logprobs or ()],
        message=message,
    )


def _usage(results: list[RequestOutput]) -> Json:
    prompt = sum(len(result.prompt_token_ids) for result in results)
    reply = sum(len(x.token_ids) for result in results for x in result.outputs)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": reply,
        "total_tokens": prompt + reply,
        "prompt_tokens_details": {"cached_tokens": sum(x.num_cached_tokens for x in results)},
    }
