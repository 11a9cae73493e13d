"""Checks the form and size of ``json_schema``, ``regex`` and ``choices``, with no tokenizer.

The limits keep llguidance quick and within its stack: its time grows with the square of a regex's
length and of an object's properties, and it follows ``$ref`` by recursion.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxpaged import validate

MAX_LENGTH = 131_072  # Characters in a schema, or in all choices together.
MAX_CHOICES = 4_096
MAX_REGEX_LENGTH = 8_192  # It also limits all a schema's patterns together.
MAX_PROPERTIES = 2_048
MAX_REF_DEPTH = 512  # The nesting depths of a schema's distinct references, added up.
# Ranges such as {1,20}, with their groups written out. Each token costs more the more ways there
# are to share a text among them, so there may be either a few, or many short ones.
MAX_RANGES, MAX_RANGES_LENGTH = 16, 8_192

_REGEX_PART = re.compile(r"\\.|\[(?:\\.|[^]\\])*+]|\{(\d{1,9})(?:,(\d{0,9}))?}|.", re.DOTALL)


def checked_regex(name: str, regex: Any) -> str:
    validate.instance(name, regex, str, "a string")
    _check_text(name, regex, MAX_REGEX_LENGTH)
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would let this pass.
        raise ValueError(f"{name} ends in a backslash that escapes nothing")
    _check_ranges(name, regex)
    return regex


def checked_choices(name: str, choices: Any) -> tuple[str, ...]:
    is_list = isinstance(choices, Sequence) and not isinstance(choices, str)
    if not is_list or not all(isinstance(choice, str) for choice in choices):
        raise TypeError(f"{name} must be a list of strings, not {choices!r:.80}")
    if not 0 < len(choices) <= MAX_CHOICES:
        raise ValueError(f"{name} takes 1 to {MAX_CHOICES:,} strings, not {len(choices):,}")
    _check_text(name, "".join(choices), MAX_LENGTH)
    return tuple(choices)


def checked_schema(name: str, schema: Any) -> str:
    """Returns the schema as JSON text, which is hashable and keeps the order of properties."""
    validate.instance(name, schema, Mapping | str, "a dict or JSON text")
    try:
        value = json.loads(schema) if isinstance(schema, str) else dict(schema)
        text = json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, not {text:.80}")
    if "x-guidance" in value:
        raise ValueError(f"{name} cannot have x-guidance, whose options loosen a schema")
    _check_text(name, text, MAX_LENGTH)
    _check_complexity(json.loads(text))
    return text


def _check_complexity(schema: dict[str, Any]) -> None:
    properties, patterns = 0, []
    references: dict[tuple[str, str], int] = {}
    # Each value, its depth, and the `$id`s around it, on which the meaning of a `$ref` depends.
    pending: list[tuple[Any, int, str]] = [(schema, 1, "")]
    while pending:
        node, depth, base = pending.pop()
        if isinstance(node, list):
            pending += [(child, depth, base) for child in node]
        if not isinstance(node, dict):
            continue
        base += "".join(_names([node.get("$id")]))
        pending += [(child, depth + 1, base) for child in node.values()]
        properties += len({*_names(node.get("properties")), *_names(node.get("required"))})
        patterns += [*_names([node.get("pattern")]), *_names(node.get("patternProperties"))]
        if isinstance(target := node.get("$ref"), str):
            references[base, target] = max(depth, references.get((base, target), 0))
    _check_size("json_schema", properties, "properties", MAX_PROPERTIES)
    _check_size("json_schema", sum(map(len, patterns)), "characters of patterns", MAX_REGEX_LENGTH)
    for pattern in patterns:
        _check_ranges("a pattern in json_schema", pattern)
    depths = sum(references.values())
    _check_size("json_schema", depths, "levels of nesting over all its $refs", MAX_REF_DEPTH)


def _check_ranges(name: str, regex: str) -> None:
    groups = [[0, 0]]  # For each open group: its ranges, and their length.
    ranges = length = 0  # In the last part, which a count would repeat.
    for match in _REGEX_PART.finditer(regex):
        if match[1]:
            times = int(match[2] or match[1])
            is_range = times > int(match[1])
            ranges, length = ranges * times + is_range, length * times + is_range * times
            continue
        groups[-1] = [groups[-1][0] + ranges, groups[-1][1] + length]
        ranges, length = groups.pop() if match[0] == ")" and len(groups) > 1 else (0, 0)
        if match[0] == "(":
            groups.append([0, 0])
    if groups[-1][0] + ranges > MAX_RANGES:
        unit = "repeats in ranges such as {1,20}, with its groups written out"
        _check_size(name, min(groups[-1][1] + length, 10**18), unit, MAX_RANGES_LENGTH)


def _names(value: Any) -> list[str]:
    """Returns a list's strings or an object's keys. What is malformed is left to llguidance."""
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
