"""Runs a chat template as transformers does. It is untrusted, so it is sandboxed and bounded."""

import dataclasses
import datetime
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox

from jaxpaged.errors import TooLong
from jaxpaged.text.messages import Json
from jaxpaged.validate import MAX_TEXT_LENGTH

MAX_STEPS = 2**24  # Turns of a loop. Gemma 4's template takes that many for about 5,000 messages.
_STEPS = "steps left"  # With its space, no template can name this variable.
_STEPS_OF_A_CALL = 16
_DICT_ATTRIBUTES = frozenset(dir(dict))


class TemplateFailed(ValueError):
    """The template raised an error, which other messages might not make it do."""


@dataclasses.dataclass(frozen=True)
class Template:
    """A chat template, with the variables that it gets besides the messages."""

    source: str
    variables: Json

    def render(self, messages: list[Json], **changes: Any) -> str:
        refusals = map(_refuse, itertools.repeat(f"{MAX_STEPS:,} steps"))
        steps = itertools.chain(itertools.repeat(True, MAX_STEPS), refusals)
        given = {**self.variables, **changes, "messages": messages, _STEPS: steps}
        try:
            return _compile(self.source).render(given)
        except TooLong:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            cause = " ".join(str(error).split())
            raise TemplateFailed(
                f"the chat template failed on these messages ({cause}): "
                "change the messages, or give the model plain text"
            ) from error

    def trial(self, messages: list[Json], **changes: Any) -> str | None:
        """Renders the messages, or returns None if the template fails on them."""
        try:
            return self.render(messages, **changes)
        except TemplateFailed:
            return None


def _refuse(limit: str) -> NoReturn:
    raise TooLong(
        f"the chat template goes over the limit of {limit} on this conversation: shorten it"
    )


def _check_length(length: int) -> None:
    if length > MAX_TEXT_LENGTH:
        _refuse(f"{MAX_TEXT_LENGTH:,} characters")


@jinja2.pass_context
def _counted(context: jinja2.runtime.Context, items: Iterable[Any]) -> Iterator[Any]:
    return itertools.compress(items, context[_STEPS])


def _measured(value: Any) -> Any:
    if isinstance(value, str | list):
        _check_length(len(value))
    return value


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset("*")

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:  # type: ignore[override]
        """Joins output within the limit. Jinja calls it for templates, macros and blocks."""
        kept, length = [], 0
        for piece in pieces:
            kept.append(piece)
            _check_length(length := length + len(piece))
        return "".join(kept)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja gives the same for `message.role`, but only after an exception, which is slow.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if isinstance(function, jinja2.runtime.Macro):  # It may recurse, with no loop.
            next(itertools.islice(context[_STEPS], _STEPS_OF_A_CALL - 1, None))
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sized) and isinstance(times, int):
                _check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


class _GenerationTag(jinja2.ext.Extension):
    """``{% generation %}`` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def through(name: str, node: Any) -> jinja2.nodes.Filter:
        return jinja2.nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)

    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's own tojson escapes HTML and sorts keys.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.filters |= {"_counted": _counted, "_measured": _measured}
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    tree = environment.parse(source)
    for loop in list(tree.find_all(jinja2.nodes.For)):
        loop.iter = through("_counted", loop.iter)
    for assignment in list(tree.find_all(jinja2.nodes.Assign)):  # Where text piles up unprinted.
        assignment.node = through("_measured", assignment.node)
    tree.set_environment(environment)
    return environment.from_string(tree)
