"""A row of a benchmark, in the form that NVIDIA's kvpress uses, and the checks of a user's rows."""

import ast
import contextlib
import hashlib
import json
import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxpaged import validate
from jaxpaged.records.tables import plain_name

LOSS = "loss"  # The task whose answer is scored by its likelihood, and not generated.
FIELDS = ("context", "question", "answer_prefix", "answer", "task", "max_new_tokens")

_KNOWN_TASK = re.compile(r"niah_\w+|vt|cwe|fwe|qa_\d|loss")  # A user's own keep their case.
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+["]"""
_TEXTS = re.compile(rf"\[\s*+(?:(?:{_QUOTED})[\s,]*+)*+\]")
_NUMBERS = re.compile(r"\[\s*+\d[\d\s,]*+\]")


class Row(NamedTuple):
    """One question about one context."""

    where: str  # For messages.
    number: int  # Its place in a user's rows, or in its task if it was generated.
    context: str
    question: str
    answer_prefix: str
    answer: list[str]
    task: str
    max_new_tokens: int

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS}

    def digest(self) -> str:
        """Identifies what is asked. Results store it, so it must keep its meaning."""
        return hashlib.sha256(json.dumps(self.fields()).encode()).hexdigest()[:12]


def checked_row(where: str, number: int, record: Any) -> Row:
    """Returns a record as a row. Its fields' names may be in any letter case."""
    validate.instance(where, record, Mapping, f"a dict with {', '.join(FIELDS)}")
    given: dict[str, Any] = {}
    for key, value in record.items():
        if (name := plain_name(str(key))) in given and name in FIELDS:
            raise ValueError(f'{where} has two fields "{name}": keep one')
        given[name] = value
    if missing := [name for name in FIELDS if name not in given]:
        raise ValueError(f'{where} lacks the field "{missing[0]}": a row has {", ".join(FIELDS)}')
    try:
        task = _text("task", given["task"]).strip()
        task = task.lower() if _KNOWN_TASK.fullmatch(task.lower()) else task
        return Row(
            where=where,
            number=number,
            context=_text("context", given["context"]),
            question=_text("question", given["question"], may_be_empty=True),
            answer_prefix=_text("answer_prefix", given["answer_prefix"], may_be_empty=True),
            answer=_references(given["answer"], task),
            task=task,
            max_new_tokens=_count(given["max_new_tokens"], least=int(task != LOSS)),
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from None


def _text(name: str, value: Any, may_be_empty: bool = False) -> str:
    if may_be_empty and value is None:  # As some programs save an empty text.
        return ""
    if not validate.text(f'"{name}"', value).strip() and not may_be_empty:
        raise ValueError(f'"{name}" is empty')
    return value


def _references(value: Any, task: str) -> list[str]:
    if isinstance(value, str) and task != LOSS:
        value = _list_in_cell(value)
    listed = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    if not listed or (task == LOSS and len(listed) > 1):
        raise ValueError(f'"answer" must list {"one text" if listed else "at least one text"}')
    return [_text("answer", str(x) if isinstance(x, numbers.Integral) else x) for x in listed]


def _list_in_cell(text: str) -> str | list[str]:
    """Reads a list of texts as JSON, pandas or NumPy writes it. Any other text is one answer."""
    if _NUMBERS.fullmatch(text.strip()):
        raise ValueError(
            f'"answer" is {text!r:.60}, which may be a list or one text: list texts in quotes'
        )
    if not _TEXTS.fullmatch(text.strip()):
        return text
    with contextlib.suppress(ValueError):
        return json.loads(text)
    with contextlib.suppress(SyntaxError, ValueError):
        return [ast.literal_eval(x) for x in re.findall(_QUOTED, text)]
    raise ValueError(f'"answer" is {text!r:.60}, which is not a valid list: write it as JSON')


def _count(value: Any, least: int) -> int:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):  # It is then refused below, by name.
            value = float(value)
    is_whole = isinstance(value, float) and value.is_integer()
    return validate.integer('"max_new_tokens"', int(value) if is_whole else value, least)
