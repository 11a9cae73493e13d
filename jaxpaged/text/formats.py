"""How each family of models writes its reasoning, and which formats a model uses."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxpaged.text import call_formats, harmony
from jaxpaged.text.call_formats import CallFormat


class ReasoningFormat(NamedTuple):
    """The markers around a family's reasoning."""

    signature: str  # Text in a template or a vocabulary that shows a model to use this format.
    opener: str
    closer: str
    ending: str  # The closer, with the white space that models write around it.
    # It is one channel among others: it may follow content, and a call ends it.
    is_channel: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return self.signature, self.opener, self.closer

    def is_named_in(self, text: str) -> bool:
        return any(marker in text for marker in self.markers)


class ReplyFormat(NamedTuple):
    """A model's formats for reasoning and for calls, where it has them."""

    reasoning: ReasoningFormat | None = None
    calls: CallFormat | None = None

    @property
    def is_harmony(self) -> bool:
        """Whether a reply is a series of messages, each with a header that says what it holds."""
        return self.reasoning == _HARMONY.reasoning

    @property
    def call_ends_reasoning(self) -> bool:
        reasoning, calls = self
        return bool(reasoning and calls and (reasoning.is_channel or calls.ends_reasoning))

    @property
    def markers(self) -> list[str]:
        reasoning, calls = self
        found: list[str | None] = [reasoning.opener, reasoning.closer] if reasoning else []
        found += [calls.opener, calls.closer, calls.quote, *calls.labels] if calls else []
        return [marker for marker in found if marker]


def choose_format(template: str, is_token: Callable[[str], bool]) -> ReplyFormat:
    """Finds a model's formats. The template wins, since a fine-tune keeps its base's tokens."""

    def first(formats: Mapping[str, Any]) -> Any:
        signatures = [x for x in formats if x in template] or [*filter(is_token, formats)]
        return formats[signatures[0]] if signatures else None

    if harmony.CHANNEL in template and harmony.MESSAGE in template:
        return _HARMONY
    calls, deepseek = dict(_CALLS), call_formats.DEEPSEEK_CALLS
    # R1's distilled models have its template, but the tokens and the calls of Qwen or Llama.
    if is_token(deepseek.opener):
        is_fenced = "```json" in template
        calls[deepseek.opener] = call_formats.FENCED_DEEPSEEK_CALLS if is_fenced else deepseek
    return ReplyFormat(first({x.signature: x for x in _REASONING}), first(calls))


_THINK = ReasoningFormat(
    signature="<think>", opener="<think>", closer="</think>", ending="\n</think>\n\n"
)
_REASONING = (
    ReasoningFormat(
        signature="<|channel>",
        opener="<|channel>thought",
        closer="<channel|>",
        ending="<channel|>",
        is_channel=True,
    ),
    _THINK,
    _THINK._replace(signature="</think>"),
    ReasoningFormat(signature="[THINK]", opener="[THINK]", closer="[/THINK]", ending="[/THINK]"),
)
# By the text in a template or a vocabulary that shows a model to use them. The first match wins.
_CALLS = {
    "<|tool_call>": call_formats.GEMMA_CALLS,
    "<parameter=": call_formats.XML_CALLS,
    "<arg_key>": call_formats.GLM_CALLS,
    "<tool_call>": call_formats.JSON_CALLS,
    "[TOOL_CALLS]": call_formats.MISTRAL_CALLS,
    "<|python_tag|>": call_formats.BARE_CALLS,
    "ipython": call_formats.BARE_CALLS,
    "<|tool_call_start|>": call_formats.LFM2_CALLS,
}
_HARMONY = ReplyFormat(
    ReasoningFormat(
        signature=harmony.CHANNEL,
        opener=harmony.ANALYSIS,
        closer=harmony.END,
        ending=harmony.END + harmony.ASSISTANT + harmony.FINAL,
    ),
    harmony.CALLS,
)
