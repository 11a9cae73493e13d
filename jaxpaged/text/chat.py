"""Renders a conversation as a prompt, and finds how far that prompt has begun the reply."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Mapping

from jaxpaged.sampling.params import SamplingParams
from jaxpaged.text import harmony, harmony_prompt
from jaxpaged.text.call_formats import JSON_CALLS
from jaxpaged.text.formats import ReasoningFormat, ReplyFormat
from jaxpaged.text.harmony_parser import HarmonyParser
from jaxpaged.text.marker_parser import MarkerParser
from jaxpaged.text.messages import ChatOptions, Json, Messages, function_of, plain_messages, text_of
from jaxpaged.text.reply import ReplyParser
from jaxpaged.text.template import Template
from jaxpaged.text.template_fitting import fit_to_template
from jaxpaged.warning import warn

# Put after a message's text to find where it ends. Its space shows whether the template trims.
_END = "JAXPAGEDxENDxOFxTEXT "
_GEMMA_TURN_END, _GEMMA_MODEL_TURN = "<turn|>", "\n<|turn>model\n"
_UNOPENED_TURN = re.compile(r"<turn\|>\n(?!\s*(?:<\|turn>|\Z))")


@dataclasses.dataclass(frozen=True)
class Chat:
    """A rendered conversation, with what it takes to parse a reply to it."""

    text: str
    format: ReplyFormat
    functions: Mapping[str, Json]
    opening: str  # What the prompt already holds of the reply.
    turn_start: int = 0  # If it is known: how many of its ids the next turn's prompt begins with.

    def parser(self, sample: int, params: SamplingParams | None = None) -> ReplyParser:
        form, functions = self.format, self.functions
        if params and not self.may_call(params):
            functions = {}
        elif params and params.constrained and form.calls:
            # A model of any family that is to answer in JSON may also write its call that way.
            form = form._replace(calls=form.calls._replace(bare=True))
        salt = f"{self._digest} {sample}"
        if form.is_harmony:
            return HarmonyParser(functions, self.opening, salt)
        return MarkerParser(form, functions, self.opening, salt)

    def may_call(self, params: SamplingParams) -> bool:
        """Returns whether a reply may call tools. A constrained one that has begun may not."""
        has_tools = bool(self.functions and self.format.calls and params.parse_tool_calls)
        return has_tools and not (params.constrained and self._start.has_begun)

    @functools.cached_property
    def _start(self) -> ReplyParser:
        return self.parser(0)

    @property
    def is_reasoning(self) -> bool:
        """Whether the prompt ends inside reasoning, or before a header that the answer needs."""
        return self._start.is_reasoning

    @property
    def may_reason(self) -> bool:
        """Whether a reply may reason: the prompt has not closed that, or begun the answer."""
        if not (reasoning := self.format.reasoning):
            return False
        is_over = self.opening.strip() or self.text[-256:].rstrip().endswith(reasoning.closer)
        return self.is_reasoning or not is_over

    @property
    def reasoning_ending(self) -> str:
        """The text after which the answer starts, if the prompt ends inside reasoning."""
        if self.format.is_harmony and self.opening == harmony.ASSISTANT:
            return harmony.FINAL
        return self.format.reasoning.ending if self.format.reasoning and self.is_reasoning else ""

    @functools.cached_property
    def _digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


class ChatRenderer:
    """A model's chat template, with the options of one request."""

    def __init__(
        self, source: str, special_tokens: Json, options: ChatOptions, form: ReplyFormat
    ) -> None:
        options = harmony_prompt.adapted_options(options) if form.is_harmony else options
        defaults = {"documents": None, "add_generation_prompt": not options.continues}
        variables = special_tokens | defaults | options.variables | {"tools": options.tools}
        self._template, self._options, self._format = Template(source, variables), options, form
        self._functions = {x["name"]: x for x in map(function_of, options.tools or ())}
        built_in = harmony_prompt.built_in_functions(variables) if form.is_harmony else []
        self._built_in = [name for name in built_in if name not in self._functions]
        self._functions |= {name: {"name": name} for name in self._built_in}

    def render(self, messages: Messages, check_length: Callable[[str], None] | None = None) -> Chat:
        """Renders up to where the reply starts. ``check_length`` may refuse the text first."""
        template, options, form = self._template, self._options, self._format
        plain = plain_messages(messages, options)
        if check_length:  # Templates may drop only reasoning, and white space around a text.
            texts, thought = (text_of(x).strip() for x in plain), form.reasoning
            check_length("".join(x for x in texts if not (thought and thought.is_named_in(x))))
        if options.continues and "tool_calls" in plain[-1]:
            raise ValueError("continue_final_message cannot go on from a message with tool_calls")
        if form.is_harmony:
            plain = harmony_prompt.adapted_messages(plain)
        calls = form.calls or JSON_CALLS
        # Some templates refuse an empty reply, so one that is to be continued gets its mark now.
        last = plain[-1]
        is_empty = options.continues and last["role"] == "assistant" and not text_of(last).strip()
        fitted = fit_to_template(template, _with_end_mark(plain) if is_empty else plain, calls)
        if fitted.ignores_tools:
            # The model may copy the description's example, which is not a call to make.
            form = form._replace(calls=calls._replace(only_offered=True))
        if fitted.ignores_tools and not calls.expects_description:
            warn(
                "this model's chat template does not read tools, so they are described to the "
                "model in the first message: it may not have been trained to call them"
            )
        if options.continues:
            marked = fitted.messages if is_empty else _with_end_mark(fitted.messages)
            opener = form.reasoning.opener if form.reasoning else None
            text, opening = _continued(template, marked, opener)
            if last["role"] != "assistant":
                form, opening = ReplyFormat(), ""
        else:
            text = template.render(fitted.messages)
            opening = _open_reasoning(template, fitted.ending, form.reasoning)
        text = _with_model_turns(template, plain, text)
        if self._format.is_harmony:
            text = harmony_prompt.repaired(text, self._built_in)
            opening = harmony_prompt.opening_in(text)
        return Chat(text=text, format=form, functions=self._functions, opening=opening)

    def read(self, text: str) -> Chat:
        """Returns the ``Chat`` of a text that this template has already rendered."""
        if self._format.is_harmony:
            opening = harmony_prompt.opening_in(text)
        else:
            opening = _open_reasoning(self._template, text, self._format.reasoning)
        return Chat(text=text, format=self._format, functions=self._functions, opening=opening)


def _open_reasoning(template: Template, text: str, reasoning: ReasoningFormat | None) -> str:
    """Returns the reasoning that the assistant's last turn leaves open, with its marker."""
    if reasoning is None:
        return ""
    _, opener, after = text.rpartition(reasoning.opener)
    if not opener or reasoning.closer in after:
        return ""
    if after.strip() and _turn_start(template, opener) in after:  # An earlier turn's marker.
        return ""
    return opener + after


def _turn_start(template: Template, opener: str) -> str:
    """Returns what the template writes before a reply and its reasoning."""
    question = [{"role": "user", "content": _END.strip()}]
    closed, opened = (
        (template.trial(question, add_generation_prompt=x) or "").rpartition(_END.strip())[2]
        for x in (False, True)
    )
    starts = (x.partition(opener)[0].strip() for x in (opened.removeprefix(closed), opened))
    return next(filter(None, starts), "")


def _with_model_turns(template: Template, messages: list[Json], text: str) -> str:
    """Opens a new turn where Gemma 4's template ends one that has text and calls, but goes on."""
    if _GEMMA_TURN_END not in template.source:
        return text
    ends_early = any("tool_calls" in x and text_of(x) for x in messages)
    if ends_early and not any(_GEMMA_TURN_END in text_of(x) for x in messages):
        text = _UNOPENED_TURN.sub(_GEMMA_TURN_END + _GEMMA_MODEL_TURN, text)
    if template.variables["add_generation_prompt"] and text.rstrip().endswith(_GEMMA_TURN_END):
        return text.rstrip() + _GEMMA_MODEL_TURN
    return text


def _continued(template: Template, marked: list[Json], opener: str | None) -> tuple[str, str]:
    """Renders up to the end mark. Returns that text, and what it holds of the reply."""
    text, found, after = template.render(marked).rpartition(_END.strip())
    if not found:
        raise ValueError(
            "continue_final_message has nothing to continue, since the chat template leaves out "
            "the last message's content: give the model plain text"
        )
    opening = text_of(marked[-1]).removesuffix(_END)
    if opener and text.rstrip().removesuffix(opening.strip()).rstrip().endswith(opener):
        opening = opener + opening
    return text if after.startswith(" ") else text.rstrip(), opening


def _with_end_mark(messages: list[Json]) -> list[Json]:
    *earlier, message = messages
    if isinstance(content := message["content"], str):
        return [*earlier, message | {"content": content + _END}]
    *parts, last = content
    return [*earlier, message | {"content": [*parts, last | {"text": last["text"] + _END}]}]
