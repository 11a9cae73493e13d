"""Turns a chat or completion request into arguments for ``LLM.submit``."""

import dataclasses
import hashlib
import json
from typing import Any

from jaxpaged import LLM, validate
from jaxpaged.sampling.params import CONSTRAINTS, SamplingParams
from jaxpaged.server import protocol
from jaxpaged.server.forced_calls import calls_schema
from jaxpaged.text.messages import Json, is_conversation

MAX_LOGPROBS = 20  # As in OpenAI's API.
_COMPLETION_TOKENS = 16  # OpenAI's default.


@dataclasses.dataclass(frozen=True)
class PreparedRequest:
    """A request with its prompts and parameters ready to submit."""

    body: protocol.ServedRequest
    prompts: list[Any]  # One conversation, or lists of ids.
    params: SamplingParams
    chat_keywords: Json = dataclasses.field(default_factory=dict)
    echoes: list[str] | None = None  # The text of each prompt, if it is to be echoed.

    def cache_salt(self, client: str) -> str:
        """Returns the salt that keeps this client's cached prefixes apart from all others."""
        parts = [client, *(getattr(self.body, name, None) for name in protocol.CACHE_FIELDS)]
        # In a JSON list, no part can pass for a piece of its neighbour.
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def prepare_chat(llm: LLM, fields: Json, max_choices: int) -> PreparedRequest:
    """Prepares a request to ``/v1/chat/completions``."""
    body = protocol.ChatCompletionRequest.parse(fields)
    if not is_conversation(body.messages):
        raise ValueError('messages must be a list like [{"role": "user", "content": "Hi"}]')
    sampling = _sampling_keywords(body, num_prompts=1, max_choices=max_choices)
    sampling["parallel_tool_calls"] = body.parallel_tool_calls
    if forced := body.forced_tools():
        for name in (*CONSTRAINTS, "stop"):  # They are for an answer, and there will be none.
            sampling.pop(name, None)
        is_named = isinstance(body.tool_choice, protocol.NamedToolChoice)
        schema = calls_schema(forced, parallel=body.parallel_tool_calls and not is_named)
        # A call in the model's own format would escape the schema.
        sampling |= {"json_schema": schema, "parse_tool_calls": False}
    return PreparedRequest(
        body=body,
        prompts=[body.messages],
        params=llm.default_params(**{"max_tokens": llm.settings["max_len"]} | sampling),
        chat_keywords=body.chat_keywords(may_force_calls=True),
    )


def prepare_completion(llm: LLM, fields: Json, max_choices: int) -> PreparedRequest:
    """Prepares a request to ``/v1/completions``. It tokenises, so keep it off the event loop."""
    body = protocol.CompletionRequest.parse(fields)
    prompt: Any = body.prompt
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    prompts = [prompt] if is_one else prompt
    sampling = _sampling_keywords(body, len(prompts), max_choices)
    chat_keywords = body.chat_keywords()
    if body.echo and (sampling.get("logprobs") is not None or sampling.get("max_tokens") == 0):
        sampling["prompt_logprobs"] = max(sampling.get("logprobs") or 0, body.prompt_logprobs or 0)
    params = llm.default_params(**{"max_tokens": _COMPLETION_TOKENS} | sampling)
    # The params are left to `submit`, which compiles a constraint under the request's own salt.
    ids, echoes = [llm.check(x, **chat_keywords) for x in prompts], None
    if body.echo and (tokenizer := llm.tokenizer):
        skips = params.skip_special_tokens
        echoes = [x if isinstance(x, str) else tokenizer.decode(x, skips) for x in prompts]
    return PreparedRequest(body=body, prompts=ids, params=params, echoes=echoes)


def _sampling_keywords(body: protocol.ServedRequest, num_prompts: int, max_choices: int) -> Json:
    """Returns the request's sampling keywords, and raises if they pass the server's limits."""
    sampling = body.sampling_keywords()
    if (choices := num_prompts * validate.integer("n", sampling.get("n", 1))) > max_choices:
        raise ValueError(
            f"n times the number of prompts is {choices:,}, over the limit of "
            f"{max_choices:,}: split the request, or raise --max-choices"
        )
    for name in ("logprobs", "prompt_logprobs"):
        validate.integer(f"the number of {name}", sampling.get(name) or 0, 0, MAX_LOGPROBS)
    if body.stream and body.prompt_logprobs is not None:
        raise ValueError("a stream has no place for prompt_logprobs: leave one out, or use echo")
    return sampling
