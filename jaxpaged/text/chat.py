"""A conversation as a prompt, and how far that prompt has begun the reply."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Mapping

from jaxpaged.sampling.params import SamplingParams
from jaxpaged.text.formats import JSON_CALLS, ReasoningFormat, ReplyFormat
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
    """A conversation as a prompt, with what it takes to read a reply to it."""

    text: str
    format: ReplyFormat
    functions: Mapping[str, Json]
    opening: str  # What the prompt already holds of the reply.

    def parser(self, sample: int, params: SamplingParams | None = None) -> ReplyParser:
        form, functions = self.format, self.functions
        if params and not self.may_call(params):
            functions = {}
        elif params and params.constrained and form.calls:
            # A model of any family that is to answer in JSON may also write its call that way.
            form = form._replace(calls=form.calls._replace(bare=True))
        return ReplyParser(form, functions, self.opening, f"{self._digest} {sample}")

    def may_call(self, params: SamplingParams) -> bool:
        """Under a constraint calls take the answer's place, so not once the prompt has begun it."""
        has_tools = bool(self.functions and self.format.calls and params.parse_tool_calls)
        return has_tools and not (params.constrained and self._has_begun)

    @functools.cached_property
    def _has_begun(self) -> bool:
        return self.parser(0).has_begun

    @functools.cached_property
    def is_reasoning(self) -> bool:
        """Whether the prompt ends inside reasoning."""
        return self.parser(0).is_reasoning

    @property
    def may_reason(self) -> bool:
        """Not once the prompt has closed the reasoning, or begun the answer."""
        if not (reasoning := self.format.reasoning):
            return False
        is_over = self.opening.strip() or self.text[-256:].rstrip().endswith(reasoning.closer)
        return self.is_reasoning or not is_over

    @property
    def reasoning_ending(self) -> str:
        """The text after which the answer starts, if the prompt ends inside reasoning."""
        return self.format.reasoning.ending if self.format.reasoning and self.is_reasoning else ""

    @functools.cached_property
    def _digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()


def render_chat(
    source: str,
    messages: Messages,
    special_tokens: Mapping[str, str],
    options: ChatOptions,
    form: ReplyFormat,
    check_length: Callable[[str], None] | None = None,
) -> Chat:
    """Up to where the reply starts: after a generation prompt, or the last message's text."""
    template, plain = _template(source, special_tokens, options), plain_messages(messages, options)
    if check_length:
        check_length(_sure_text(plain, form.reasoning))
    if options.continues and "tool_calls" in plain[-1]:
        raise ValueError("continue_final_message cannot go on from a message with tool_calls")
    calls = form.calls or JSON_CALLS
    # Some templates refuse an empty reply, so one that is to be continued has its mark already.
    last = plain[-1]
    is_empty = options.continues and last["role"] == "assistant" and not text_of(last).strip()
    fitted = fit_to_template(template, _marked(plain) if is_empty else plain, calls)
    if fitted.tools_are_described:
        form = form._replace(calls=calls._replace(only_offered=True))  # It may copy the example.
        warn(
            "this model's chat template does not read tools, so they are described to the model "
            "in the first message: it may not have been trained to call them"
        )
    if options.continues:
        marked = fitted.messages if is_empty else _marked(fitted.messages)
        text, opening = _continued(template, marked), text_of(marked[-1]).removesuffix(_END)
        opener = form.reasoning.opener if form.reasoning else None
        if opener and text.rstrip().removesuffix(opening.strip()).rstrip().endswith(opener):
            opening = opener + opening
        if plain[-1]["role"] != "assistant":
            form, opening = ReplyFormat(), ""
    else:
        text = template.render(fitted.messages)
        opening = _open_reasoning(template, fitted.ending, form.reasoning)
    return Chat(_with_model_turns(template, plain, text), form, _functions(options), opening)


def read_chat(
    source: str,
    text: str,
    special_tokens: Mapping[str, str],
    options: ChatOptions,
    form: ReplyFormat,
) -> Chat:
    """For a text that this template has rendered."""
    opening = _open_reasoning(_template(source, special_tokens, options), text, form.reasoning)
    return Chat(text, form, _functions(options), opening)


def _template(source: str, special_tokens: Mapping[str, str], options: ChatOptions) -> Template:
    defaults = {"documents": None, "add_generation_prompt": not options.continues}
    return Template(
        source, {**special_tokens, **defaults, **options.variables, "tools": options.tools}
    )


def _functions(options: ChatOptions) -> dict[str, Json]:
    return {function["name"]: function for function in map(function_of, options.tools or ())}


def _sure_text(messages: list[Json], reasoning: ReasoningFormat | None) -> str:
    """Without what a template may drop: white space around a text, and reasoning."""
    texts = (text_of(message).strip() for message in messages)
    return "".join(x for x in texts if not (reasoning and reasoning.is_named_in(x)))


def _open_reasoning(template: Template, text: str, reasoning: ReasoningFormat | None) -> str:
    """The reasoning that the text leaves open in the assistant's last turn, with its marker."""
    if reasoning is None:
        return ""
    _, opener, after = text.rpartition(reasoning.opener)
    if not opener or reasoning.closer in after:
        return ""
    if after.strip() and _turn_start(template, opener) in after:  # An earlier turn's marker.
        return ""
    return opener + after


def _turn_start(template: Template, opener: str) -> str:
    """What the template writes before a reply and its reasoning."""
    question = [{"role": "user", "content": _END.strip()}]
    closed, opened = (
        (template.trial(question, add_generation_prompt=x) or "").rpartition(_END.strip())[2]
        for x in (False, True)
    )
    starts = (x.partition(opener)[0].strip() for x in (opened.removeprefix(closed), opened))
    return next(filter(None, starts), "")


def _with_model_turns(template: Template, messages: list[Json], text: str) -> str:
    """Gemma 4's template ends a turn that has both text and calls, but goes on as if it had not."""
    if _GEMMA_TURN_END not in template.source:
        return text
    ends_early = any("tool_calls" in x and text_of(x) for x in messages)
    if ends_early and not any(_GEMMA_TURN_END in text_of(x) for x in messages):
        text = _UNOPENED_TURN.sub(_GEMMA_TURN_END + _GEMMA_MODEL_TURN, text)
    if template.variables["add_generation_prompt"] and text.rstrip().endswith(_GEMMA_TURN_END):
        return text.rstrip() + _GEMMA_MODEL_TURN
    return text


def _continued(template: Template, marked: list[Json]) -> str:
    text, found, after = template.render(marked).rpartition(_END.strip())
    if not found:
        raise ValueError(
            "continue_final_message has nothing to continue, since the chat template leaves out "
            "the last message's content: give the model plain text"
        )
    return text if after.startswith(" ") else text.rstrip()


def _marked(messages: list[Json]) -> list[Json]:
    *earlier, message = messages
    if isinstance(content := message["content"], str):
        return [*earlier, message | {"content": content + _END}]
    *parts, last = content
    return [*earlier, message | {"content": [*parts, last | {"text": last["text"] + _END}]}]
