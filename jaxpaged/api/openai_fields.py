"""The fields of an OpenAI request, with vLLM's additions, as our keywords.

A null field is an absent one. A field that could change the reply is applied or refused.
"""

from collections.abc import Mapping
from typing import Any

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
}
# These are the caller's to read, or leave the reply as it is.
_PASSED_OVER = {
    *("messages", "prompt", "model", "stream", "stream_options", "user", "metadata", "store"),
    *("service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    *("prediction", "priority", "request_id"),
}
_ANY_OBJECT = {"type": "object"}


def keywords(request: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a request sets: keywords for ``SamplingParams``, and keywords for ``LLM.chat``."""
    given = {name: value for name, value in request.items() if value is not None}
    _refuse_unsupported(given)
    return _sampling(given) | _logprobs(given) | _constraint(given), _chat(given)


def _refuse_unsupported(given: dict[str, Any]) -> None:
    harmless: dict[str, Any] = {  # The value at which each asks for what we do anyway.
        "add_generation_prompt": not given.get("continue_final_message"),
        "bad_words": [],
        "best_of": given.get("n", 1),
        "echo": False,
        "include_stop_str_in_output": False,
        "length_penalty": 1,
        "modalities": ["text"],
        "parallel_tool_calls": True,
        "suffix": "",
        "use_beam_search": False,
    }
    if not given.get("tools"):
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
        found.append(("json_schema", _ANY_OBJECT))
    elif kind == "json_schema":
        schema = _object("response_format.json_schema", form.get("json_schema")).get("schema")
        found.append(("json_schema", _object("response_format.json_schema.schema", schema)))
    if len(found) > 1:
        raise ValueError("give one constraint, in response_format, structured_outputs or guided_*")
    return dict(found)


def _chat(given: dict[str, Any]) -> dict[str, Any]:
    chat: dict[str, Any] = {}
    if validate.choice("tool_choice", given.get("tool_choice", "auto"), ("auto", "none")) == "none":
        chat["tools"] = None
    elif "tools" in given:
        chat["tools"] = validate.sequence("tools", given["tools"]) or None
    for name, check in (
        ("chat_template_kwargs", _object),
        ("continue_final_message", validate.flag),
    ):
        if name in given:
            chat[name] = check(name, given[name])
    return chat


def _object(name: str, value: Any) -> Any:
    return validate.instance(name, value, Mapping, "an object")
