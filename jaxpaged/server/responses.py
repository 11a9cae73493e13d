"""Formats the library's outputs as OpenAI's responses, whole or as server-sent events."""

import json
import time
import uuid

from jaxpaged import CompletionOutput, RequestOutput
from jaxpaged.server.forced_calls import read_calls
from jaxpaged.server.logprobs import CompletionLogprobs, LogprobsFormatter
from jaxpaged.server.output_queue import Delta
from jaxpaged.server.preprocessing import PreparedRequest
from jaxpaged.server.protocol import ChatCompletionRequest
from jaxpaged.text.messages import Json

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


def event(data: str) -> str:
    return f"data: {data}\n\n"


class _ChatChoice:
    """Formats one choice of a chat, from its whole output or from each delta in turn."""

    def __init__(self, request: PreparedRequest, formatter: LogprobsFormatter) -> None:
        self._request, self._formatter = request, formatter
        self._has_begun, self._calls = False, 0
        self._held: list[str] = []  # The content of forced calls, until it is whole.

    def part(self, output: CompletionOutput) -> Json | None:
        request, reason = self._request, output.finish_reason
        new = output.message or {}
        if not request.params.parse_tool_calls:  # Forced calls arrive as JSON content.
            self._held.append(new["content"])
            new = new | (read_calls("".join(self._held)) if reason else {"content": ""})
        message: Json = {} if self._has_begun else {"role": "assistant", "content": ""}
        self._has_begun = True
        message |= {name: new[name] for name in ("content", "reasoning") if new.get(name)}
        if calls := self._calls_to_send(new.get("tool_calls", [])):
            message["tool_calls"] = calls
            if not (request.body.stream or message["content"]):
                message["content"] = None
        logprobs = None if request.params.logprobs is None else self._formatter.format_chat(output)
        if not (message or logprobs or reason):
            return None
        return {
            "delta" if request.body.stream else "message": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if self._calls and reason == "stop" else reason,
        }

    def _calls_to_send(self, calls: list[Json]) -> list[Json]:
        if not self._request.params.parallel_tool_calls:  # Mistral writes several as one.
            calls = calls[: 1 - self._calls]
        if self._request.body.stream:
            calls = [call | {"index": index} for index, call in enumerate(calls, self._calls)]
        self._calls += len(calls)
        return calls


class _TextChoice:
    """Formats one choice of a completion, from its whole output or from each delta in turn."""

    def __init__(
        self,
        request: PreparedRequest,
        formatter: LogprobsFormatter,
        first: RequestOutput,
        echo: str | None,
    ) -> None:
        params, self._echo, self._logprobs = request.params, echo or "", None
        if params.logprobs is not None:
            reply = formatter.tokenizer.stream(first.prompt_token_ids, params.skip_special_tokens)
            self._logprobs = CompletionLogprobs(formatter, params.logprobs, reply)
            if echo is not None:
                self._logprobs.add_prompt(first, echo)

    def part(self, output: CompletionOutput) -> Json | None:
        text, self._echo = self._echo + (output.text or ""), ""
        logprobs = self._logprobs and self._logprobs.format(output)
        if not (text or logprobs or output.finish_reason):
            return None
        return {"text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}


class ResponseBuilder:
    """Builds one request's response. Sample ``i`` of prompt ``p`` is the choice ``p * n + i``."""

    def __init__(self, request: PreparedRequest, model: str, formatter: LogprobsFormatter) -> None:
        self._request, self._formatter = request, formatter
        self._choices: dict[int, _ChatChoice | _TextChoice] = {}
        self.has_logprobs = request.params.logprobs is not None
        self._is_chat = isinstance(request.body, ChatCompletionRequest)
        self._include_usage = request.body.stream_options.include_usage
        prefix, kind = "cmpl", "text_completion"
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion" + (".chunk" if request.body.stream else "")
        name = f"{prefix}-{uuid.uuid4().hex}"
        self._head: Json = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        if self._include_usage:
            self._head["usage"] = None

    def whole(self, results: list[RequestOutput]) -> str:
        """Returns the JSON of a response that is not streamed."""
        request, choices, extra = self._request, list[Json](), {}
        for prompt, result in enumerate(results):
            if (count := request.body.prompt_logprobs) is not None:
                extra = {"prompt_logprobs": self._formatter.format_prompt(result, count)}
            parts = self._parts(prompt, [result])
            choices += parts if self._is_chat else [part | extra for part in parts]
        body = self._head | {"choices": choices, "usage": _usage(results)}
        return _encode(body | extra if self._is_chat else body)

    def events(self, deltas: list[Delta]) -> str:
        """Returns one event for each choice that has changed, however many steps that took."""
        by_prompt: dict[int, list[RequestOutput]] = {}
        for prompt, delta in deltas:
            by_prompt.setdefault(prompt, []).append(delta)
        parts = [part for each in by_prompt.items() for part in self._parts(*each)]
        return "".join([event(_encode(self._head | {"choices": [part]})) for part in parts])

    def last_events(self, results: list[RequestOutput]) -> str:
        usage = event(_encode(self._head | {"choices": [], "usage": _usage(results)}))
        return (usage if self._include_usage else "") + event("[DONE]")

    def _parts(self, prompt: int, deltas: list[RequestOutput]) -> list[Json]:
        parts = []
        by_sample = zip(*(delta.outputs for delta in deltas), strict=True)
        for index, outputs in enumerate(by_sample, prompt * self._request.params.n):
            output = outputs[0] if len(outputs) == 1 else _joined(outputs)
            if index not in self._choices:
                self._choices[index] = self._new_choice(prompt, deltas[0])
            has_changed = output.token_ids or output.finish_reason
            if has_changed and (part := self._choices[index].part(output)):
                parts.append({"index": index, **part})
        return parts

    def _new_choice(self, prompt: int, first: RequestOutput) -> _ChatChoice | _TextChoice:
        request = self._request
        if self._is_chat:
            return _ChatChoice(request, self._formatter)
        echo = None if request.echoes is None else request.echoes[prompt]
        return _TextChoice(request, self._formatter, first, echo)


def _joined(outputs: tuple[CompletionOutput, ...]) -> CompletionOutput:
    """Joins a reply's successive deltas into one."""
    messages = [x.message or {} for x in outputs]
    message: Json = {
        name: "".join(x.get(name, "") for x in messages) for name in ("content", "reasoning")
    }
    message["tool_calls"] = [call for x in messages for call in x.get("tool_calls", ())]
    return CompletionOutput(
        text="".join(x.text or "" for x in outputs),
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
