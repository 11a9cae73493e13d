"""The fields of an OpenAI request, with vLLM's additions, as our keywords.

A null field is an absent one. A field that could change the reply is applied or refused.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxpaged import validate
from jaxpaged.sampling.params import MAX_LOGPROBS

_SAME_NAME = (
    *("n", "temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "stop"),
    *("top_k", "min_p", "repetition_penalty", "min_tokens", "stop_token_ids", "prompt_logprobs"),
)
_FLAGS = ("ignore_eos", "skip_special_tokens")
_LENGTHS = ("max_tokens", "max_completion_tokens")
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "choices"}
_GUIDED = {f"guided_{kind}": name for kind, name in _STRUCTURED.items()}
_APPLIED = {
    *(*_SAME_NAME, *_FLAGS, *_LENGTHS, *_GUIDED, "response_format", "structured_outputs"),
    *("logit_bias", "logprobs", "top_logprobs"),
    *("tools", "tool_choice", "chat_template_kwargs", "continue_final_message"),
    *("reasoning_effort", "documents"),
}
# Requests share cached prefixes only if they agree in these. OpenAI's last two replace `user`.
CACHE_FIELDS = ("cache_salt", "user", "safety_identifier", "prompt_cache_key")
# These are the caller's to read, or leave the reply as it is.
_PASSED_OVER = {
    *("messages", "prompt", "model", "stream", "stream_options", "metadata", "store"),
    *(*CACHE_FIELDS, "prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
    *("service_tier", "verbosity", "prediction", "priority", "request_id", "session_id"),
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_ANY_OBJECT = {"type": "object"}
_TOOL_CHOICES = 'none, auto, required, {"type": "function", ...} or {"type": "allowed_tools", ...}'


class ToolChoice(NamedTuple):
    shown: list[Any]  # To the model.
    allowed: list[Any]
    mode: str  # "none", "auto", "required", or "named" for exactly one call.


def keywords(request: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a request sets: keywords for ``SamplingParams``, and keywords for ``LLM.chat``."""
    given = {name: value for name, value in request.items() if value is not None}
    _refuse_unsupported(given)
    constraint, choice = _constraint(given), tool_choice(given)
    if choice.mode not in ("auto", "none"):
        raise ValueError(
            "tool_choice can force a call only in the server's chats: use auto or none"
        )
    chat = _chat(given)
    if choice.mode == "none" or "tools" in given:
        chat["tools"] = choice.shown or None
    return _sampling(given) | _logprobs(given) | constraint, chat


def tool_choice(given: Mapping[str, Any]) -> ToolChoice:
    """Reads ``tools`` and ``tool_choice``, which are not null."""
    if (choice := given.get("tool_choice", "auto")) == "none":
        return ToolChoice([], [], choice)
    tools = validate.sequence("tools", given.get("tools", []))
    kind = choice.get("type") if isinstance(choice, Mapping) else None
    if choice not in ("auto", "required") and kind not in ("function", "allowed_tools"):
        raise ValueError(f"tool_choice must be {_TOOL_CHOICES}, not {choice!r:.80}")
    if choice != "auto" and not tools:
        raise ValueError("this tool_choice needs tools: give some, or leave it out")
    if kind is None:
        return ToolChoice(tools, tools, choice)
    if kind == "function":
        return ToolChoice(tools, _named(tools, [choice]), "named")
    what = "tool_choice.allowed_tools"
    subset = _object(what, choice.get("allowed_tools"))
    allowed = _named(tools, validate.sequence(f"{what}.tools", subset.get("tools")))
    mode = validate.choice(f"{what}.mode", subset.get("mode"), ("auto", "required"))
    if mode == "required" and not allowed:
        raise ValueError(f"{what} requires a call, but lists no tools")
    return ToolChoice(allowed, allowed, mode)


def function_of(what: str, tool: Any) -> Mapping[str, Any]:
    """A tool's function, which has a name."""
    function = _object(f"the function of {what}", _object(what, tool).get("function", tool))
    validate.text(f"the name of {what}", function.get("name"))
    return function


def _named(tools: list[Any], wanted: list[Any]) -> list[Any]:
    by_name = {function_of(f"tool {index}", x)["name"]: x for index, x in enumerate(tools)}
    names = {function_of("tool_choice", x)["name"] for x in wanted}
    for name in names:
        validate.choice("the function in tool_choice", name, by_name)
    return [tool for name, tool in by_name.items() if name in names]


def _refuse_unsupported(given: dict[str, Any]) -> None:
    harmless: dict[str, Any] = {  # The value at which each asks for what we do anyway.
        "add_generation_prompt": not given.get("continue_final_message"),
        "bad_words": [],
        "best_of": given.get("n", 1),
        "echo": False,
        "functions": [],
        "include_reasoning": True,
        "include_stop_str_in_output": False,
        "length_penalty": 1,
        "modalities": ["text"],
        "parallel_tool_calls": True,
        "return_token_ids": False,
        "return_tokens_as_token_ids": False,
        "suffix": "",
        "use_beam_search": False,
    }
    if "prompt" in given or "messages" in given:
        harmless["add_special_tokens"] = "prompt" in given  # A template writes its own.
    if not given.get("tools") or given.get("tool_choice") == "none":
        harmless["parallel_tool_calls"] = given.get("parallel_tool_calls")
    for name, value in given.items():
        if name not in _APPLIED and name not in _PASSED_OVER and value != harmless.get(name):
            raise ValueError(f"{name:.80}={value!r:.80} is not supported: leave it out")


def _sampling(given: dict[str, Any]) -> dict[str, Any]:
    sampling = {name: given[name] for name in _SAME_NAME if name in given}
    sampling |= {name: validate.flag(name, given[name]) for name in _FLAGS if name in given}
    lengths = {validate.integer(name, given[name], least=0) for name in _LENGTHS if name in given}
    if len(lengths) > 1:
        raise ValueError("max_tokens and max_completion_tokens differ: give one")
    if lengths:
        [sampling["max_tokens"]] = lengths
    if "seed" in given:  # OpenAI's is signed.
        sampling["seed"] = validate.integer("seed", given["seed"], -(2**63), 2**64 - 1) % 2**64
    if given.get("stop") == "":
        sampling["stop"] = ()
    if given.get("top_k") == -1:
        sampling["top_k"] = 0
    if given.get("top_p") == 0:  # OpenAI's always keeps the likeliest token.
        sampling |= {"top_p": 1.0, "top_k": 1}
    if "logit_bias" in given:
        biases = _object("logit_bias", given["logit_bias"])
        if not all(str(token).isdecimal() for token in biases):
            raise ValueError('logit_bias must have token ids for keys, such as {"13": -5}')
        sampling["logit_bias"] = {int(token): bias for token, bias in biases.items()}
    return sampling


def _logprobs(given: dict[str, Any]) -> dict[str, Any]:
    """A chat has a switch and ``top_logprobs``, and a completion has the count in ``logprobs``."""
    wanted = given.get("logprobs")
    top = validate.integer("top_logprobs", given.get("top_logprobs", 0), 0, MAX_LOGPROBS)
    if wanted is True:
        return {"logprobs": top}
    if top:
        raise ValueError("top_logprobs needs logprobs to be true")
    return {} if wanted is None else {"logprobs": None if wanted is False else wanted}


def _constraint(given: dict[str, Any]) -> dict[str, Any]:
    found = [(name, given[field]) for field, name in _GUIDED.items() if field in given]
    for kind, value in _object("structured_outputs", given.get("structured_outputs", {})).items():
        if kind in _STRUCTURED and value is not None:
            found.append((_STRUCTURED[kind], value))
        elif kind == "json_object" and value:
            found.append(("json_schema", _ANY_OBJECT))
        elif value:
            raise ValueError(f"structured_outputs takes json, regex or choice, not {kind!r:.80}")
    form = _object("response_format", given.get("response_format", {"type": "text"}))
    kinds = ("text", "json_object", "json_schema")
    if (kind := validate.choice("response_format.type", form.get("type"), kinds)) == "json_object":
        # llama.cpp's clients put a schema here.
        found.append(("json_schema", form.get("schema") or _ANY_OBJECT))
    elif kind == "json_schema":
        schema = _object("response_format.json_schema", form.get("json_schema")).get("schema")
        found.append(("json_schema", _object("response_format.json_schema.schema", schema)))
    if len(found) > 1:
        raise ValueError("give one constraint, in response_format, structured_outputs or guided_*")
    return dict(found)


def _chat(given: dict[str, Any]) -> dict[str, Any]:
    chat: dict[str, Any] = {}
    variables = dict(_object("chat_template_kwargs", given.get("chat_template_kwargs", {})))
    if "reasoning_effort" in given and "prompt" not in given:
        effort = validate.choice("reasoning_effort", given["reasoning_effort"], _EFFORTS)
        # Most templates have only a switch.
        variables = {"enable_thinking": effort != "none"} | variables | {"reasoning_effort": effort}
    if "documents" in given:
        variables["documents"] = validate.sequence("documents", given["documents"])
    if variables:
        chat["chat_template_kwargs"] = variables
    if (name := "continue_final_message") in given:
        chat[name] = validate.flag(name, given[name])
    return chat


def _object(name: str, value: Any) -> Any:
    return validate.instance(name, value, Mapping, "an object")
