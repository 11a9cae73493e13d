"""OpenAI's request bodies, with vLLM's additions, and the library's keywords that they stand for.

A null field counts as absent. A field that could change the reply is either applied or refused.
``jaxpaged generate`` reads batch files with this module, so it must import no web framework.
"""

import reprlib
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AliasPath, BeforeValidator, Field, model_validator

from jaxpaged import validate
from jaxpaged.sampling.params import MAX_LOGPROBS
from jaxpaged.text.messages import Json

# Requests share cached prefixes only if they agree in these. OpenAI's last two replace `user`.
CACHE_FIELDS = ("cache_salt", "user", "safety_identifier", "prompt_cache_key")
# These fields leave the reply as it is, whatever their values.
_IGNORED = {
    *("model", "stream", "stream_options", "metadata", "store", "service_tier", "verbosity"),
    *(*CACHE_FIELDS, "prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
    *("prediction", "priority", "request_id", "session_id"),
}
# These fields are not supported, except at the value that asks for what happens anyway.
_NO_EFFECT = {
    "bad_words": [],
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
_CONSTRAINT_KEYWORDS = {"json": "json_schema", "regex": "regex", "choice": "choices"}
_ANY_OBJECT = {"type": "object"}


def _must_be(wanted: str) -> pydantic.WrapValidator:
    """Returns a validator that gives a union one message, in place of one for each member."""

    def check(value: Any, handler: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise ValueError(f"must be {wanted}, not {reprlib.repr(value):.80}") from None

    return pydantic.WrapValidator(check)


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Count = Annotated[int, Field(ge=0, le=validate.INT32_MAX)]
# Without `fail_fast`, a huge list of wrong values would make an error for each.
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Prompts = Annotated[list[str | TokenIds], Field(fail_fast=True)]


class _Object(pydantic.BaseModel, strict=True, extra="allow"):
    """A JSON object whose values are never coerced: true is no integer, and "3" is no number."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Json:
        if not isinstance(fields, dict):
            raise ValueError(f"must be an object, not {reprlib.repr(fields):.80}")
        return {name: value for name, value in fields.items() if value is not None}


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    openai_schema: Any = Field(default=None, validation_alias=AliasPath("json_schema", "schema"))
    llama_cpp_schema: Any = Field(default=None, validation_alias="schema")


class StreamOptions(_Object):
    include_usage: Annotated[bool, BeforeValidator(lambda value: value or False)] = False


class NamedToolChoice(_Object):
    type: Literal["function"]


class AllowedToolsChoice(_Object):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = Field(validation_alias=AliasPath("allowed_tools", "mode"))
    tools: list[Any] = Field(validation_alias=AliasPath("allowed_tools", "tools"))


class RequestBody(_Object):
    """The body of a request, which refuses a field that it does not know."""

    @classmethod
    def parse(cls, body: Json) -> Self:
        """Validates a body, and raises a short ``ValueError`` that names the first wrong field."""
        try:
            request = cls.model_validate(body)
        except pydantic.ValidationError as errors:
            error = errors.errors()[0]
            field = ".".join(map(str, error["loc"])) or "a field's name"
            if error["type"] == "missing":
                raise ValueError(f"the request needs {field}") from None
            if error["type"] == "value_error":
                raise ValueError(f"{field} {error['ctx']['error']}") from None
            problem = error["msg"].replace("Input should", "must")
            raise ValueError(f"{field} {problem}, not {reprlib.repr(error['input']):.80}") from None
        for name, value in (request.model_extra or {}).items():
            if not request._ignores(name, value):
                shown = reprlib.repr(value)
                raise ValueError(f"{name:.80}={shown:.80} is not supported: leave it out")
        return request

    def _ignores(self, name: str, value: Any) -> bool:
        """Returns whether a field that is not declared may have this value."""
        return name == "model"


class _SamplingFields(RequestBody):
    """The fields that ``SamplingParams`` has under the same names. It checks their ranges."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    max_tokens: Count | None = None
    min_tokens: int | None = None
    stop: Any = None  # `Any` marks a field whose whole shape the library checks.
    stop_token_ids: Any = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    logit_bias: Json | None = None
    prompt_logprobs: int | None = None


class GenerationRequest(_SamplingFields):
    """What chats and completions share, which is also a batch line's body without its prompt."""

    max_completion_tokens: Count | None = None
    # A chat has a switch here and a count in `top_logprobs`. A completion has the count here.
    logprobs: Annotated[bool | int | None, _must_be("true, false or an integer")] = None
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: Json = Field(default_factory=dict)
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    tools: Any = None
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedToolChoice | AllowedToolsChoice,
        _must_be('none, auto, required, a function, or allowed_tools with a "mode" and "tools"'),
    ] = "auto"
    documents: list[Any] | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    continue_final_message: bool | None = None

    def sampling_keywords(self) -> Json:
        """Returns the keywords of ``SamplingParams`` that the request sets."""
        given = self.model_fields_set & _SamplingFields.model_fields.keys()
        keywords = {name: getattr(self, name) for name in given}
        if self.stop == "":
            keywords["stop"] = ()
        if self.top_k == -1:
            keywords["top_k"] = 0
        if self.top_p == 0:  # OpenAI's always keeps the likeliest token.
            keywords |= {"top_p": 1.0, "top_k": 1}
        if self.seed is not None:  # OpenAI's is signed.
            keywords["seed"] = self.seed % 2**64
        if self.logit_bias is not None:
            if not all(token.isdecimal() for token in self.logit_bias):
                raise ValueError('logit_bias must have token ids for keys, such as {"13": -5}')
            keywords["logit_bias"] = {int(token): x for token, x in self.logit_bias.items()}
        length = self.max_completion_tokens
        if length is not None and keywords.setdefault("max_tokens", length) != length:
            raise ValueError("max_tokens and max_completion_tokens differ: give one")
        if self.logprobs is True:
            keywords["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        elif self.logprobs is not None:
            keywords["logprobs"] = None if self.logprobs is False else self.logprobs
        return keywords | self._constraint()

    def chat_keywords(self, may_force_calls: bool = False) -> Json:
        """Returns the keywords of ``LLM.chat`` that the request sets."""
        keywords, variables = Json(), self.chat_template_kwargs
        if self.forced_tools() and not may_force_calls:
            raise ValueError("tool_choice can force a call only in the server's chats: use auto")
        if self.tools is not None or self.tool_choice == "none":
            keywords["tools"] = self.shown_tools() or None
        if effort := self.reasoning_effort:  # Most templates have only a switch.
            switch = {"enable_thinking": effort != "none"}
            variables = switch | variables | {"reasoning_effort": effort}
        if self.documents is not None:
            variables = variables | {"documents": self.documents}
        if variables:
            keywords["chat_template_kwargs"] = variables
        if self.continue_final_message is not None:
            keywords["continue_final_message"] = self.continue_final_message
        return keywords

    def shown_tools(self) -> list[Any]:
        """Returns the tools that the model sees."""
        if (choice := self.tool_choice) == "none":
            return []
        tools = validate.sequence("tools", [] if self.tools is None else self.tools)
        if choice != "auto" and not tools:
            raise ValueError("this tool_choice needs tools: give some, or leave it out")
        return _find_tools(tools, choice.tools) if isinstance(choice, AllowedToolsChoice) else tools

    def forced_tools(self) -> list[Any]:
        """Returns the tools of which the reply must call one. With none, the reply is free."""
        shown, choice = self.shown_tools(), self.tool_choice
        if isinstance(choice, NamedToolChoice):
            return _find_tools(shown, [choice.model_extra])
        if (choice if isinstance(choice, str) else choice.mode) != "required":
            return []
        if not shown:
            raise ValueError("tool_choice.allowed_tools requires a call, but lists no tools")
        return shown

    def _constraint(self) -> Json:
        """Returns the one constraint that the request gives, if any, as a keyword."""
        guided = [(kind, getattr(self, f"guided_{kind}")) for kind in _CONSTRAINT_KEYWORDS]
        found = []
        for kind, value in (*guided, *self.structured_outputs.items()):
            if kind in _CONSTRAINT_KEYWORDS and value is not None:
                found.append((_CONSTRAINT_KEYWORDS[kind], value))
            elif kind == "json_object" and value:
                found.append(("json_schema", _ANY_OBJECT))
            elif value:
                raise ValueError(f"structured_outputs.{kind:.80} is not json, regex or choice")
        if (form := self.response_format).type == "json_object":
            found.append(("json_schema", form.llama_cpp_schema or _ANY_OBJECT))
        elif form.type == "json_schema":
            schema = _object("response_format.json_schema.schema", form.openai_schema)
            found.append(("json_schema", schema))
        if len(found) > 1:
            raise ValueError("give only one of response_format, structured_outputs and guided_*")
        return dict(found)

    def _ignores(self, name: str, value: Any) -> bool:
        if name == "parallel_tool_calls" and (not self.tools or self.tool_choice == "none"):
            return True
        implied = {"best_of": self.n or 1, "add_generation_prompt": not self.continue_final_message}
        return name in _IGNORED or value == (_NO_EFFECT | implied).get(name)


class ServedRequest(GenerationRequest):
    """A request to generate over HTTP, which also says how to send the reply."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = None


class ChatCompletionRequest(ServedRequest):
    """The body of ``/v1/chat/completions``."""

    messages: Any
    parallel_tool_calls: bool = True
    add_special_tokens: Literal[False] = False  # A chat template writes its own.


class CompletionRequest(ServedRequest):
    """The body of ``/v1/completions``."""

    prompt: Annotated[str | TokenIds | Prompts, _must_be("a text, token ids, or a list of either")]
    echo: bool = False
    add_special_tokens: Literal[True] = True
    reasoning_effort: Annotated[None, BeforeValidator(lambda _: None)] = None  # It is ignored.


class _TokenizeFields(RequestBody):
    """The fields of ``/tokenize`` that choose what it returns beside the ids."""

    return_token_strs: bool = False
    with_pieces: bool = False


class TokenizeTextRequest(_TokenizeFields):
    """The body of ``/tokenize`` for a text, with vLLM's two fields and then llama.cpp's."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    content: str = ""
    add_special: bool | None = None
    parse_special: bool = True


class TokenizeChatRequest(GenerationRequest, _TokenizeFields):
    """The body of ``/tokenize`` for messages, which may be a whole chat request."""

    messages: Any
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    parallel_tool_calls: Any = None


class DetokenizeRequest(RequestBody):
    """The body of ``/detokenize``."""

    tokens: TokenIds


def function_of(what: str, tool: Any) -> Json:
    """Returns a tool's function, and raises if it has no name. ``what`` names the tool."""
    function = _object(f"the function of {what}", _object(what, tool).get("function", tool))
    validate.text(f"the name of {what}", function.get("name"))
    return function


def _find_tools(tools: list[Any], wanted: list[Any]) -> list[Any]:
    """Returns those of ``tools`` whose functions have the names of the ``wanted`` ones."""
    by_name = {function_of(f"tool {index}", x)["name"]: x for index, x in enumerate(tools)}
    names = {function_of("tool_choice", x)["name"] for x in wanted}
    for name in names:
        validate.choice("the function in tool_choice", name, by_name)
    return [tool for name, tool in by_name.items() if name in names]


def _object(name: str, value: Any) -> Json:
    return validate.instance(name, value, dict, "an object")
