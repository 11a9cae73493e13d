"""Turns a request's body into what to ask of the ``LLM``, and how to answer."""

import dataclasses
import hashlib
import json
from typing import Any

from jaxpaged import validate
from jaxpaged.api.llm import LLM
from jaxpaged.sampling.params import CONSTRAINTS, SamplingParams
from jaxpaged.server import protocol
from jaxpaged.server.errors import ApiError
from jaxpaged.server.json_calls import calls_schema
from jaxpaged.server.limits import MAX_LOGPROBS
from jaxpaged.text.messages import Json, is_conversation

_COMPLETION_TOKENS = 16  # OpenAI's default.


@dataclasses.dataclass(frozen=True)
class Order:
    prompts: list[Any]  # One conversation, or lists of ids.
    params: SamplingParams
    stream: bool
    include_usage: bool
    prompt_logprobs: int | None  # As asked for. `params` also has those that an echo needs.
    cache_salt: str
    chat_keywords: Json = dataclasses.field(default_factory=dict)
    forces_calls: bool = False
    echoes: list[str] | None = None  # Each prompt's text.

    @property
    def is_chat(self) -> bool:
        return is_conversation(self.prompts[0])


class OrderReader:
    """It parses and tokenises, so it is not for the event loop. ``client`` stands for a key."""

    def __init__(self, llm: LLM, name: str, max_choices: int) -> None:
        self._llm, self._name, self._max_choices = llm, name, max_choices
        self._settings = llm.settings

    def chat(self, body: bytearray, client: str) -> Order:
        fields = self._fields(body, needs="messages", not_here="prompt")
        if not is_conversation(fields["messages"]):
            raise ValueError('messages must be a list like [{"role": "user", "content": "Hi"}]')
        parallel = validate.flag("parallel_tool_calls", fields.pop("parallel_tool_calls", True))
        choice = protocol.tool_choice(fields)
        sampling, keywords = protocol.keywords(fields | {"tools": None, "tool_choice": None})
        sampling["parallel_tool_calls"] = parallel
        if forces_calls := choice.mode in ("required", "named"):
            _force_calls(sampling, choice.allowed, parallel and choice.mode == "required")
        self._check_sampling(sampling, prompts=1)
        return Order(
            [fields["messages"]],
            self._llm.default_params(**{"max_tokens": self._settings["max_len"]} | sampling),
            *_delivery(fields),
            _cache_salt(fields, client),
            chat_keywords=keywords | {"tools": choice.shown or None},
            forces_calls=forces_calls,
        )

    def completion(self, body: bytearray, client: str) -> Order:
        fields = self._fields(body, needs="prompt", not_here="messages")
        prompts, echo = _prompts(fields["prompt"]), validate.flag("echo", fields.pop("echo", False))
        sampling, keywords = protocol.keywords(fields)
        self._check_sampling(sampling, len(prompts), echo)
        if echo and (sampling.get("logprobs") is not None or sampling.get("max_tokens") == 0):
            counts = (sampling.get(name) or 0 for name in ("logprobs", "prompt_logprobs"))
            sampling["prompt_logprobs"] = max(counts)
        params = self._llm.default_params(**{"max_tokens": _COMPLETION_TOKENS} | sampling)
        # With no params, which `submit` checks under the request's own salt.
        ids = [self._llm.check(prompt, **keywords) for prompt in prompts]
        echoes = [self._text(prompt, params) for prompt in prompts] if echo else None
        return Order(ids, params, *_delivery(fields), _cache_salt(fields, client), echoes=echoes)

    def _fields(self, body: bytearray, needs: str, not_here: str) -> Json:
        fields = read_fields(body, self._name)
        if needs not in fields or not_here in fields:
            raise ValueError(f"this route needs {needs}, and takes no {not_here}")
        return fields

    def _check_sampling(self, sampling: Json, prompts: int, echo: bool = False) -> None:
        if (choices := prompts * validate.integer("n", sampling.get("n", 1))) > self._max_choices:
            raise ValueError(
                f"n times the number of prompts is {choices:,}, over the limit of "
                f"{self._max_choices:,}: split the request, or raise --max-choices"
            )
        asked = [name for name in ("logprobs", "prompt_logprobs") if sampling.get(name) is not None]
        for name in asked:
            validate.integer(f"the number of {name}", sampling[name], 0, MAX_LOGPROBS)
        if self._settings["acts_after_prompt"] and ("prompt_logprobs" in asked or (echo and asked)):
            raise ValueError(
                "this server's cache method acts only after a prompt, so a prompt's "
                "log-probabilities would be the baseline's: score the method with `jaxpaged eval`"
            )

    def _text(self, prompt: str | list[int], params: SamplingParams) -> str:
        assert self._llm.tokenizer is not None
        if isinstance(prompt, str):
            return prompt
        return self._llm.tokenizer.decode(prompt, params.skip_special_tokens)


def read_fields(body: bytearray, model: str) -> Json:
    """Those that are not null."""
    try:
        parsed = json.loads(body)
    except ValueError as error:
        raise ValueError(f"the body is not JSON ({error})") from None
    validate.instance("the body", parsed, dict, "a JSON object")
    fields = {name: value for name, value in parsed.items() if value is not None}
    check_model(validate.text("model", fields.get("model", model)), model)
    return fields


def check_model(asked: str, served: str) -> None:
    if asked != served:
        message = f"the model {asked!r:.200} is not served here: ask for {served!r}"
        raise ApiError(404, message, "model_not_found")


def _force_calls(sampling: Json, tools: list[Any], parallel: bool) -> None:
    for name in (*CONSTRAINTS, "stop"):  # They are for an answer, and there will be none.
        sampling.pop(name, None)
    # A call in the model's own format would escape the schema.
    sampling |= {"json_schema": calls_schema(tools, parallel), "parse_tool_calls": False}


def _cache_salt(fields: Json, client: str) -> str:
    """The parts are a JSON list, so that none can pass for a piece of its neighbour."""
    validate.text("cache_salt", fields.get("cache_salt", ""))
    parts = [client, *map(fields.get, protocol.CACHE_FIELDS)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _delivery(fields: Json) -> tuple[bool, bool, int | None]:
    stream = validate.flag("stream", fields.get("stream", False))
    options = validate.instance(
        "stream_options", fields.get("stream_options", {}), dict, "an object"
    )
    usage = validate.flag("stream_options.include_usage", options.get("include_usage") or False)
    if stream and "prompt_logprobs" in fields:
        raise ValueError("a stream has no place for prompt_logprobs: leave one out, or use echo")
    return stream, usage, fields.get("prompt_logprobs")


def _prompts(prompt: Any) -> list[str | list[int]]:
    def is_one(value: Any) -> bool:
        is_ids = isinstance(value, list) and all(type(x) is int for x in value)
        return is_ids or isinstance(value, str)

    if is_one(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_one, prompt)):
        return prompt
    raise TypeError("prompt must be a text, a list of token ids, or a list of either")
