"""Renders a chat template as transformers does. A template is untrusted, so it is sandboxed."""

import dataclasses
import datetime
import functools
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from jaxpaged.text.formats import ReplyFormat
from jaxpaged.text.messages import ChatOptions, Json, Messages, plain_messages, text_of
from jaxpaged.text.reply import ReplyParser
from jaxpaged.warning import warn

# Put after a message's text to find where it ends. Its space shows whether the template trims.
_END = "JAXPAGEDxENDxOFxTEXT "
_READ, _DUMPED = "JAXPAGEDxREADx", "JAXPAGEDxDUMPEDx"

Render = Callable[[list[Json]], str]


@dataclasses.dataclass(frozen=True)
class Chat:
    """A conversation as a prompt, with what it takes to read a reply to it."""

    text: str
    format: ReplyFormat
    functions: Mapping[str, Json]
    opening: str  # What the prompt already holds of the reply.

    def parser(self, sample: int, constrained: bool = False) -> ReplyParser:
        """A constrained reply has the caller's own format, so all of it is content."""
        if constrained:
            return ReplyParser(ReplyFormat(), {})
        return ReplyParser(self.format, self.functions, self.opening, f"{self._digest} {sample}")

    @functools.cached_property
    def _digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


def render_chat(
    template: str,
    messages: Messages,
    special_tokens: Mapping[str, str],
    options: ChatOptions,
    form: ReplyFormat,
) -> Chat:
    """Up to where the reply starts: after a generation prompt, or the last message's text."""
    defaults = {"documents": None, "add_generation_prompt": not options.continues}
    variables = {**special_tokens, **defaults, **options.variables, "tools": options.tools}
    render = functools.partial(_render, template, variables)
    *earlier, last = plain = _with_readable_parts(render, plain_messages(messages))
    if options.tools and "tools" not in template:
        warn("this model's chat template does not read tools, so the model will not see them")
    opener = form.reasoning.opener if form.reasoning else None
    if options.continues:
        text = _continued(render, earlier, last)
        opening = text_of(last)
        if opener and text.rstrip().removesuffix(opening.strip()).rstrip().endswith(opener):
            opening = opener + opening
        if last["role"] != "assistant":
            form, opening = ReplyFormat(), ""
    else:
        text, opening = render(plain), ""
        # The second rendering shows that the marker is the template's, and not the message's.
        is_open = opener and text.rstrip().endswith(opener)
        if opener and is_open and render([*earlier, _marked(last)]).rstrip().endswith(opener):
            opening = opener
    functions = [tool.get("function", tool) for tool in options.tools or ()]
    return Chat(text, form, {function["name"]: function for function in functions}, opening)


def _render(template: str, variables: Json, messages: list[Json]) -> str:
    try:
        return _compile(template).render(variables, messages=messages)
    except Exception as error:  # A template is a program, and may fail in any way.
        cause = " ".join(str(error).split())
        raise ValueError(
            f"the chat template failed on these messages ({cause}): "
            "change the messages, or give the model plain text"
        ) from error


def _with_readable_parts(render: Render, messages: list[Json]) -> list[Json]:
    """Joins a message's parts unless a trial shows that the template reads them there."""
    listed = {index for index, x in enumerate(messages) if isinstance(x["content"], list)}
    if not listed:
        return messages
    trial = list(messages)
    for index in listed:
        part = {"type": "text", "text": f"{_READ}{index}x", "unread": f"{_DUMPED}{index}x"}
        trial[index] = messages[index] | {"content": [part]}
    try:
        text = render(trial)
    except ValueError:
        text = ""
    read, dumped = ({int(x) for x in re.findall(rf"{tag}(\d+)x", text)} for tag in (_READ, _DUMPED))
    joined = listed - (read - dumped)
    return [x | {"content": text_of(x)} if i in joined else x for i, x in enumerate(messages)]


def _continued(render: Render, earlier: list[Json], last: Json) -> str:
    if "tool_calls" in last:
        raise ValueError("continue_final_message cannot go on from a message with tool_calls")
    text, found, after = render([*earlier, _marked(last)]).rpartition(_END.strip())
    if not found:
        raise ValueError(
            "continue_final_message has nothing to continue, since the chat template leaves out "
            "the last message's content: give the model plain text"
        )
    return text if after.startswith(" ") else text.rstrip()


def _marked(message: Json) -> Json:
    if isinstance(content := message["content"], str):
        return message | {"content": content + _END}
    *parts, last = content
    return message | {"content": [*parts, last | {"text": last["text"] + _END}]}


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
