"""The form and size of ``json_schema``, ``regex`` and ``choices``, which need no tokenizer.

The limits keep llguidance quick and within its stack: its time grows with the square of a regex's
length and of an object's properties, and it follows ``$ref`` by recursion.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

MAX_LENGTH = 131_072  # Characters in a schema, or in all choices together.
MAX_CHOICES = 4_096
MAX_REGEX_LENGTH = 8_192  # Also of all a schema's patterns together.
MAX_PROPERTIES = 2_048
MAX_REF_DEPTH = 512  # The nesting depths of a schema's distinct references, added up.


def checked_regex(regex: Any) -> str | None:
    if regex is None:
        return None
    if not isinstance(regex, str):
        raise TypeError(f"regex must be a string, not {regex!r:.80}")
    _check_text("regex", regex, MAX_REGEX_LENGTH)
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would let this pass.
        raise ValueError("regex ends in a backslash that escapes nothing")
    return regex


def checked_choices(choices: Any) -> tuple[str, ...] | None:
    if choices is None:
        return None
    is_list = isinstance(choices, Sequence) and not isinstance(choices, str)
    if not is_list or not all(isinstance(choice, str) for choice in choices):
        raise TypeError(f"choices must be a list of strings, not {choices!r:.80}")
    if not 0 < len(choices) <= MAX_CHOICES:
        raise ValueError(f"choices takes 1 to {MAX_CHOICES:,} strings, not {len(choices):,}")
    _check_text("choices", "".join(choices), MAX_LENGTH)
    return tuple(choices)


def checked_schema(schema: Any) -> str | None:
    """As text, which is hashable and keeps the order of properties that a reply follows."""
    if schema is None:
        return None
    if not isinstance(schema, Mapping | str):
        raise TypeError(f"json_schema must be a dict or JSON text, not {schema!r:.80}")
    try:
        value = json.loads(schema) if isinstance(schema, str) else dict(schema)
        text = json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"json_schema must be a JSON object, not {text:.80}")
    if "x-guidance" in value:
        raise ValueError("json_schema cannot have x-guidance, whose options loosen a schema")
    _check_text("json_schema", text, MAX_LENGTH)
    _check_complexity(json.loads(text))
    return text


def _check_complexity(schema: dict[str, Any]) -> None:
    properties = patterns = 0
    references: dict[tuple[str, str], int] = {}
    for node, depth, base in _objects(schema):
        properties += len({*_names(node.get("properties")), *_names(node.get("required"))})
        patterns += sum(map(len, _names([node.get("pattern")])))
        patterns += sum(map(len, _names(node.get("patternProperties"))))
        if isinstance(target := node.get("$ref"), str):
            references[base, target] = max(depth, references.get((base, target), 0))
    _check_size("json_schema", properties, "properties", MAX_PROPERTIES)
    _check_size("json_schema", patterns, "characters of patterns", MAX_REGEX_LENGTH)
    depths = sum(references.values())
    _check_size("json_schema", depths, "levels of nesting over all its $refs", MAX_REF_DEPTH)


def _objects(schema: dict[str, Any]) -> Iterator[tuple[dict[str, Any], int, str]]:
    """Each object, its depth, and the ``$id``s around it, on which a ``$ref``'s target depends."""
    pending: list[tuple[Any, int, str]] = [(schema, 1, "")]
    while pending:
        value, depth, base = pending.pop()
        if isinstance(value, dict):
            base += "".join(_names([value.get("$id")]))
            yield value, depth, base
            pending += [(child, depth + 1, base) for child in value.values()]
        elif isinstance(value, list):
            pending += [(child, depth, base) for child in value]


def _names(value: Any) -> list[str]:
    """The strings in a list, or an object's keys. What is malformed is left to llguidance."""
    return [x for x in value if isinstance(x, str)] if isinstance(value, dict | list) else []


def _check_text(name: str, text: str, most: int) -> None:
    _check_size(name, len(text), "characters", most)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: {error}") from None


def _check_size(name: str, size: int, unit: str, most: int) -> None:
    if size > most:
        raise ValueError(f"{name} is too large: it has {size:,} {unit}, and the limit is {most:,}")
