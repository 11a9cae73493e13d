"""Turns a row into tokens as kvpress does, and grades a reply to it as RULER does."""

import re
from typing import NamedTuple

from jaxpaged.sweeps.rows import LOSS, Row
from jaxpaged.text.messages import ChatOptions
from jaxpaged.text.tokenizer import Tokenizer, encode_rendered, render

_CUT = "#jaxpaged:end-of-context#"
_ANY_REFERENCE = re.compile(r"qa(_.*)?", re.I)  # Their references all spell one answer.


class Question(NamedTuple):
    """A row without its context."""

    task: str
    row: int
    digest: str
    token_ids: list[int]  # The question, the end of the user's turn, and the answer's prefix.
    references: list[str]
    max_new_tokens: int
    target_ids: list[int]  # What `loss` scores. It is empty for any other task.

    def grade(self, prediction: str) -> float:
        """Returns the share of the references that a reply contains, in any letter case."""
        found = [x.lower() in prediction.lower() for x in self.references]
        return float(any(found)) if _ANY_REFERENCE.fullmatch(self.task) else sum(found) / len(found)


class Prompt(NamedTuple):
    """A row in tokens."""

    context_ids: list[int]
    question: Question

    @property
    def length(self) -> int:
        """Its tokens, with those of the longest reply."""
        reply = len(self.question.target_ids) or self.question.max_new_tokens
        return len(self.context_ids) + len(self.question.token_ids) + reply


def encode(tokenizer: Tokenizer, row: Row) -> Prompt:
    """Tokenises the context and the question apart, so that questions can share a context."""
    target_ids = []
    if row.task == LOSS:
        context_ids = tokenizer.encode(row.context)
        token_ids = tokenizer.encode_continuation(row.question + row.answer_prefix)
        target_ids = tokenizer.encode_continuation(row.answer[0])
    else:
        context, closing = _in_template(tokenizer, row.context)
        context_ids = encode_rendered(tokenizer, context)
        asked = row.question + closing + row.answer_prefix
        token_ids = tokenizer.encode(asked, add_special_tokens=False)
    if not token_ids:  # The reply's first token would come from before the method acted.
        token_ids = [context_ids.pop()]
    if not context_ids:
        raise ValueError("its context has too few tokens")
    question = Question(
        row.task, row.number, row.digest(), token_ids, row.answer, row.max_new_tokens, target_ids
    )
    return Prompt(context_ids, question)


def _in_template(tokenizer: Tokenizer, context: str) -> tuple[str, str]:
    """Returns the text up to the context's end, and what closes the user's turn."""
    if tokenizer.chat_template is None:
        return tokenizer.special_tokens.get("bos_token", "") + context, "\n"
    options = ChatOptions(variables={"enable_thinking": False})
    chat = render(tokenizer, [{"role": "user", "content": context + _CUT}], options)
    before, _, closing = chat.text.rpartition(_CUT)
    return before, closing
