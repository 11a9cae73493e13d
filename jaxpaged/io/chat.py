"""Renders a chat template as transformers does. A template is untrusted, so it is sandboxed."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox


def render_chat(
    template: str, messages: Sequence[Mapping[str, Any]], special_tokens: Mapping[str, str]
) -> str:
    """The conversation as text, with the generation prompt."""
    variables = {"messages": _plain_messages(messages), "tools": None, "documents": None}
    try:
        return _compile(template).render(special_tokens, **variables, add_generation_prompt=True)
    except Exception as error:  # A template is a program, and may fail in any way.
        cause = " ".join(str(error).split())
        raise ValueError(
            f"the chat template failed on these messages ({cause}): "
            "change the messages, or give the model plain text"
        ) from error


def _plain_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Checks the messages, and copies them as JSON so that a template reaches no live object."""
    example = "such as {'role': 'user', 'content': 'Hello'}"
    if not isinstance(messages, list | tuple):
        raise TypeError(f"messages must be a list of dicts {example}")
    if not messages:
        raise ValueError(f"messages is empty: give at least one, {example}")
    plain = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"message {index} must be a dict {example}")
        if not isinstance(message.get("role"), str):
            raise ValueError(f"message {index} needs a 'role' that is a str, {example}")
        fields = {key: value for key, value in message.items() if value is not None}
        if isinstance(parts := fields.get("content"), list):
            fields["content"] = "".join(_text_of(part, index) for part in parts)
        if not isinstance(fields.get("content", "" if "tool_calls" in fields else None), str):
            raise ValueError(f"message {index} needs a 'content' that is a str, {example}")
        try:
            plain.append(json.loads(json.dumps(fields)))
        except TypeError as error:
            raise TypeError(f"message {index} must hold only JSON values: {error}") from None
    return plain


def _text_of(part: Any, index: int) -> str:
    if isinstance(part, Mapping) and isinstance(part.get("text"), str):
        return part["text"]
    raise ValueError(
        f"message {index} has 'content' other than text, which is all that models read"
    )


class _GenerationTag(jinja2.ext.Extension):
    """``{% generation %}`` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's own tojson escapes HTML and sorts keys.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(template)
