"""Finds the prompt among a record's fields. docs/command.md lists the layouts."""

import dataclasses
from typing import Any

from jaxpaged.cli.prompt_file.turns import from_history, to_messages, to_tools
from jaxpaged.records.json_files import parse_cell
from jaxpaged.records.tables import plain_name

# The first rank that a record has holds its prompt, and two fields of that rank are ambiguous.
_RANKS = (
    ("prompt", "messages"),
    ("conversations", "conversation"),
    ("instruction", "question", "problem", "query"),
    ("input", "inputs", "text"),
    ("chosen",),
)
_CONVERSATIONS = ("messages", "conversations", "conversation", "chosen")
_COMPLETE = _RANKS[0]  # These hold no answer that is to be held out.
_SYSTEM = ("system", "system_prompt")
_BESIDE = (*_SYSTEM, "history", "tools")  # What the model is to see, wherever a record has it.


@dataclasses.dataclass(frozen=True)
class Record:
    """One prompt of a file."""

    where: str  # The file and the line.
    asked: dict[str, Any]  # `prompt` or `messages`, and any `tools` or a batch line's `body`.
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)
    reference: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Turns held out.
    wraps_prompt: bool = False  # Whether a "system" or a "history" made messages of a "prompt".


def prompt_fields(field: str | None) -> list[str]:
    return [name for rank in _ranks(field) for name in rank]


def to_record(where: str, row: dict[str, Any], field: str | None, hold_out: bool) -> Record:
    if field is None and isinstance(row.get("body"), dict) and row.keys().isdisjoint(_COMPLETE):
        return _batch_line(where, dict(row))
    fields = _Fields(where, row)
    name, given = fields.take_prompt(_ranks(field))
    value = _with_earlier_turns(fields, _with_passage(fields, name, given))
    reference: list[Any] = []
    if name not in _COMPLETE:
        while hold_out and _is_conversation(value) and value[-1]["role"] == "assistant":
            reference.insert(0, value.pop())
        if reference and all(message["role"] == "system" for message in value):
            raise ValueError(f"{where} has no turn before the assistant's answer")
    asked = _asked(value)
    if tools := fields.take(("tools",)):
        asked["tools"] = to_tools(where, tools)
    wraps_prompt = name == "prompt" and isinstance(given, str) and "messages" in asked
    return Record(where, asked, extra=fields.rest, reference=reference, wraps_prompt=wraps_prompt)


def check_neighbours(*rows: tuple[str, dict[str, Any]]) -> None:
    """Raises if a row has all of its neighbour's fields but the prompt's."""
    (where, fewer), (_, more) = sorted(rows, key=lambda row: len(row[1]))
    if len(more) == len(fewer) + 1 and len(missing := more.keys() - fewer.keys()) == 1:
        names = set(map(plain_name, more))
        prompt = next((x for x in prompt_fields(None) if x in names), None)
        if plain_name(*missing) == prompt:
            raise ValueError(
                f'{where} lacks the "{prompt}" that the record beside it has: add it, or choose '
                "another field with --prompt-field"
            )


class _Fields:
    """A row's fields, found in any letter case. ``rest`` has those that were not taken."""

    def __init__(self, where: str, row: dict[str, Any]) -> None:
        self.where, self.rest = where, dict(row)
        self._keys = {plain_name(key): key for key in row} | {key: key for key in row}

    def filled(self, names: tuple[str, ...]) -> list[str]:
        return [x for x in names if x in self._keys and self.rest.get(self._keys[x])]

    def take(self, names: tuple[str, ...]) -> Any:
        """Removes and returns the one of these fields that is not empty, or returns None."""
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
    """Returns a prompt as text, ids or messages, and raises if it is none of them."""
    must_be_turns = name in _CONVERSATIONS
    value = parse_cell(f'{where}: "{name}"', value) if must_be_turns else value
    if _is_conversation(value):
        return to_messages(where, value)
    is_ids = isinstance(value, list) and all(isinstance(x, int) for x in value)
    if must_be_turns or not value or not (is_ids or isinstance(value, str)):
        kind = "a list of messages" if must_be_turns else "one text, a list of ids or messages"
        raise ValueError(
            f'{where} has a "{name}" of {value!r:.40}: it must be {kind}, and not empty'
        )
    return value


def _with_passage(fields: _Fields, name: str, value: Any) -> Any:
    """Joins an instruction or a question to the field with the text that it is about."""
    if isinstance(value, str) and name == "instruction":
        return _paragraphs(value, fields.take_text(("input", "context")))
    if isinstance(value, str) and name == "question":
        return _paragraphs(fields.take_text(("context", "passage")), value)
    return value


def _with_earlier_turns(fields: _Fields, value: Any) -> Any:
    """Adds the system prompt and the history that other fields hold, or refuses the record."""
    where, system, history = fields.where, fields.take_text(_SYSTEM), fields.take(("history",))
    if not (system or history):
        return value
    if not (isinstance(value, str) or _is_conversation(value)):
        raise ValueError(
            f'{where} has ids, which a "system" or a "history" cannot go before: '
            "give text, or rename that field"
        )
    turns = [{"role": "user", "content": value}] if isinstance(value, str) else value
    opening = turns[:1] if turns[0]["role"] in ("system", "developer") else []
    if system and opening and opening[0].get("content") != system:
        raise ValueError(f'{where} has a "system" field and another system message: keep one')
    first = opening or ([{"role": "system", "content": system}] if system else [])
    return [*first, *from_history(where, history or []), *turns[len(opening) :]]


def _batch_line(where: str, row: dict[str, Any]) -> Record:
    url = row.get("url") or "/v1/completions"
    if not str(url).rstrip("/").endswith("/completions"):
        raise ValueError(f"{where} asks for {url!r:.60}: only chat and completions are answered")
    body = dict(row.pop("body"))
    if outside := _Fields(where, row).filled(_BESIDE):
        raise ValueError(f'{where} has {_listed(outside)} outside its "body": move it in there')
    given = {name: value for name in _COMPLETE if (value := body.pop(name, None)) is not None}
    if len(given) != 1:
        raise ValueError(f'{where} needs just one of {_listed(list(_COMPLETE))} in its "body"')
    [(name, value)] = given.items()
    return Record(where, _asked(_checked(where, name, value)) | {"body": body}, extra=row)


def _asked(value: Any) -> dict[str, Any]:
    return {"messages" if _is_conversation(value) else "prompt": value}


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def _listed(names: list[str]) -> str:
    return " and ".join(f'"{name}"' for name in names)
