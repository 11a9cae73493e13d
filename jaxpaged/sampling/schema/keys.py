"""Rewrites ``propertyNames`` as ``properties`` or ``patternProperties``."""

import json
from typing import Any

from jaxpaged.sampling.constraints import MAX_PROPERTIES
from jaxpaged.sampling.schema import formats
from jaxpaged.sampling.schema.references import Node, Schema, part


def rewrite_property_names(schema: Schema, node: Node) -> None:
    """Rewrites the node in place if that is exact, or else leaves it for llguidance to refuse."""
    if "propertyNames" not in node:
        return
    options = schema.options([node["propertyNames"]], _keywords, unions={"anyOf"})
    if not options or not all(isinstance(x, dict | bool) for x in options):
        return
    possible: list[Node] = [{} if x is True else x for x in options if x is not False]
    rules = [{keyword: x[keyword] for keyword in _keywords(x)} for x in possible]
    if rules == [{}]:
        del node["propertyNames"]
    elif "patternProperties" in node:
        return
    elif all(rule.keys() & {"enum", "const"} for rule in rules):
        if all(len(rule.keys() - {"type"}) == 1 for rule in rules):
            _list_names(schema, node, rules)
    elif not (node.get("properties") or node.get("required")):
        patterns = [*map(_pattern, rules)]
        if None not in patterns:
            either = "|".join(f"({x})" for x in patterns)
            node["patternProperties"] = {either: _take_value(node)}


def _keywords(rule: Node) -> set[str]:
    """Returns the keywords that restrict a key."""
    keywords = set(rule) - ({"type"} if rule.get("type") == "string" else set())
    return keywords if formats.restricts(part(rule, "format", str)) else keywords - {"format"}


def _list_names(schema: Schema, node: Node, rules: list[Node]) -> None:
    lists = ([x["const"]] if "const" in x else part(x, "enum", list) for x in rules)
    # A key is always a string, so pydantic reads those of an IntEnum from their digits.
    names = dict.fromkeys(x if isinstance(x, str) else json.dumps(x) for xs in lists for x in xs)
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
    if rule.keys() <= {"minLength", "maxLength"} and all(type(x) is int for x in rule.values()):
        return rf"^[\s\S]{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}}$"
    return None
