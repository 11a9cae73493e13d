"""Rewrites ``propertyNames`` as ``properties`` or ``patternProperties``."""

import json
from typing import Any

from jaxpaged.sampling.constraints import MAX_PROPERTIES
from jaxpaged.sampling.schema import formats
from jaxpaged.sampling.schema.references import Node, Schema, part

_LENGTHS = {"minLength", "maxLength"}


def rewrite_property_names(schema: Schema, node: Node) -> None:
    """Rewrites the node in place if that is exact, or else leaves it for llguidance to refuse."""
    if "propertyNames" not in node:
        return
    rules = _rules(schema, node["propertyNames"])
    if rules == [{}]:
        del node["propertyNames"]
    elif rules is None or "patternProperties" in node:
        return
    elif all(rule.keys() & {"enum", "const"} for rule in rules):
        if all(len(rule.keys() - {"type"}) == 1 for rule in rules):
            _list_names(schema, node, rules)
    elif not (node.get("properties") or node.get("required")):
        patterns = [*map(_pattern, rules)]
        if None not in patterns:
            either = "|".join(f"({x})" for x in patterns)
            node["patternProperties"] = {either: _take_value(node)}


def _rules(schema: Schema, names: Any) -> list[Node] | None:
    """Returns the alternatives that a key may meet, with ``$ref`` and ``anyOf`` followed."""
    pending = [names]
    rules: list[Node] = []
    for _ in range(256):  # References may form a cycle.
        if not pending:
            return rules
        if isinstance(rule := pending.pop(), bool):
            rules += [{}] * rule
            continue
        if not isinstance(rule, dict):
            return None
        rule = dict(rule)
        if rule.get("type") == "string":
            del rule["type"]
        if "format" in rule and not formats.restricts(part(rule, "format", str)):
            del rule["format"]
        if rule.keys() == {"$ref"} and part(rule, "$ref", str) in schema.definitions:
            pending.append(schema.target(rule))
        elif rule.keys() == {"anyOf"}:
            pending += part(rule, "anyOf", list)[::-1]
        else:
            rules.append(rule)
    return None


def _list_names(schema: Schema, node: Node, rules: list[Node]) -> None:
    listed = (
        x
        for rule in rules
        for x in ([rule["const"]] if "const" in rule else part(rule, "enum", list))
    )
    # A key is always a string, so pydantic reads those of an IntEnum from their digits.
    names = dict.fromkeys(x if isinstance(x, str) else json.dumps(x) for x in listed)
    if len(names) > MAX_PROPERTIES:
        raise ValueError(f"propertyNames lists over the limit of {MAX_PROPERTIES:,} properties")
    named = {name: x for name, x in part(node, "properties", dict).items() if name in names}
    value = {"$ref": schema.define("value", _take_value(node))}
    node["properties"] = named | {name: value for name in names if name not in named}


def _take_value(node: Node) -> Any:
    """Closes the object. Returns what it allowed under the keys that it did not name."""
    value = node.get("additionalProperties", True)
    del node["propertyNames"]
    node["additionalProperties"] = False
    return value


def _pattern(rule: Node) -> str | None:
    if rule.keys() == {"pattern"}:
        return part(rule, "pattern", str)
    if rule.keys() == {"format"}:
        return formats.pattern_of(rule["format"])
    if rule.keys() <= _LENGTHS and all(type(x) is int for x in rule.values()):
        return rf"^[\s\S]{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}}$"
    return None
