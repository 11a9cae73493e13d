"""Finds the prompt among a record's fields. docs/command.md lists the layouts."""

import dataclasses
from typing import Any

from jaxpaged.io.prompt_file.json_files import parse_json
from jaxpaged.io.prompt_file.turns import from_history, to_messages, to_tools
from jaxpaged.warning import warn

# The first rank that a record has holds its prompt, and two fields of that rank are ambiguous.
_RANKS = (
    ("prompt", "messages"),
    ("conversations", "conversation"),
    ("instruction", "question", "problem", "query"),
    ("input", "inputs", "text"),
    ("chosen",),
)
_CONVERSATIONS = ("messages", "conversations", "conversation", "chosen")
_COMPLETE = _RANKS[0]  # These hold all that the model is to see, and no more.
_SYSTEM = ("system", "system_prompt")


@dataclasses.dataclass(frozen=True)
class Record:
    """``asked`` has ``prompt`` or ``messages``, and perhaps ``tools`` or a batch's ``body``."""

    where: str
    asked: dict[str, Any]
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)
    reference: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Turns held out.


def plain_name(name: str) -> str:
    return name.strip().lower()


def prompt_fields(field: str | None) -> list[str]:
    return [name for rank in _ranks(field) for name in rank]


def to_record(where: str, row: dict[str, Any], field: str | None, hold_out: bool) -> Record:
    if field is None and isinstance(row.get("body"), dict) and row.keys().isdisjoint(_COMPLETE):
        return _batch_line(where, dict(row))
    fields = _Fields(where, row)
    name, value = fields.take_prompt(_ranks(field))
    reference = []
    if name not in _COMPLETE:
        value = _with_companions(fields, name, value)
        while hold_out and _is_conversation(value) and value[-1]["role"] == "assistant":
            reference.append(value.pop())
        if reference and all(message["role"] == "system" for message in value):
            raise ValueError(f"{where} has no turn before the assistant's answer")
    elif fields.filled(_SYSTEM):
        warn('"system" is not sent beside "prompt" or "messages": make it the first message')
    asked = _asked(value)
    if tools := fields.take(("tools",)):
        asked["tools"] = to_tools(where, tools)
    return Record(where, asked, fields.rest, reference[::-1])


class _Fields:
    """Finds names in any letter case, and keeps what has not been taken."""

    def __init__(self, where: str, row: dict[str, Any]) -> None:
        self.where, self.rest = where, dict(row)
        self._keys = {plain_name(key): key for key in row} | {key: key for key in row}

    def filled(self, names: tuple[str, ...]) -> list[str]:
        return [x for x in names if x in self._keys and self.rest.get(self._keys[x])]

    def take(self, names: tuple[str, ...]) -> Any:
        """The one of these that is not empty, if there is one."""
        if len(found := self.filled(names)) > 1:
            raise ValueError(f"{self.where} has both {_listed(found)}: keep one")
        return self.rest.pop(self._keys[found[0]]) if found else None

    def take_text(self, names: tuple[str, ...]) -> str:
        if not isinstance(text := self.take(names) or "", str):
            raise ValueError(f'{self.where} has {text!r:.40} for its "{names[0]}": it must be text')
        return text

    def take_prompt(self, ranks: tuple[tuple[str, ...], ...]) -> tuple[str, Any]:
        for rank in ranks:
            if present := {x: self.rest.pop(self._keys[x]) for x in rank if x in self._keys}:
                given = [name for name, value in present.items() if value is not None]
                if len(given) > 1:
                    raise ValueError(
                        f"{self.where} needs just one of {_listed(given)}: "
                        "choose with --prompt-field"
                    )
                name = (given or list(present))[0]
                return name, _checked(self.where, name, present[name])
        raise ValueError(
            f'{self.where} has no "{ranks[0][0]}" among its fields {list(self.rest)!r:.200}: '
            "choose one with --prompt-field"
        )


def _ranks(field: str | None) -> tuple[tuple[str, ...], ...]:
    return _RANKS if field is None else ((plain_name(field),),)


def _checked(where: str, name: str, value: Any) -> Any:
    """Text, ids or messages."""
    must_be_turns = name in _CONVERSATIONS
    if must_be_turns and isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_json(f'{where}: "{name}"', value)  # As a table's cell holds it.
    if _is_conversation(value):
        return to_messages(where, value)
    is_ids = isinstance(value, list) and all(isinstance(x, int) for x in value)
    if must_be_turns or not value or not (is_ids or isinstance(value, str)):
        kind = "a list of messages" if must_be_turns else "one text, a list of ids or messages"
        raise ValueError(
            f'{where} has a "{name}" of {value!r:.40}: it must be {kind}, and not empty'
        )
    return value


def _with_companions(fields: _Fields, name: str, value: Any) -> Any:
    """Adds what a dataset keeps in other fields: a passage, earlier turns and a system prompt."""
    before = []
    if isinstance(value, str):
        if name == "instruction":
            value = _paragraphs(value, fields.take_text(("input", "context")))
        elif name == "question":
            value = _paragraphs(fields.take_text(("context", "passage")), value)
        if history := fields.take(("history",)):
            text = isinstance(history, str)
            pairs = parse_json(f'{fields.where}: "history"', history) if text else history
            before = from_history(fields.where, pairs)
    elif not _is_conversation(value) or value[0]["role"] == "system":
        return value
    if system := fields.take_text(_SYSTEM):
        before.insert(0, {"role": "system", "content": system})
    if isinstance(value, str):
        return [*before, {"role": "user", "content": value}] if before else value
    return before + value


def _batch_line(where: str, row: dict[str, Any]) -> Record:
    url = row.get("url") or "/v1/completions"
    if not str(url).rstrip("/").endswith("/completions"):
        raise ValueError(f"{where} asks for {url!r:.60}: only chat and completions are answered")
    body = dict(row.pop("body"))
    given = {name: value for name in _COMPLETE if (value := body.pop(name, None)) is not None}
    if len(given) != 1:
        raise ValueError(f'{where} needs just one of {_listed(list(_COMPLETE))} in its "body"')
    [(name, value)] = given.items()
    return Record(where, _asked(_checked(where, name, value)) | {"body": body}, row)


def _asked(value: Any) -> dict[str, Any]:
    return {"messages" if _is_conversation(value) else "prompt": value}


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def _listed(names: list[str]) -> str:
    return " and ".join(f'"{name}"' for name in names)
