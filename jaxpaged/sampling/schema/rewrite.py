"""Brings a schema to the keywords that llguidance has. Every reply still conforms to the given one.

What has no such form is refused, here or by llguidance, and is never approximated.
"""

import bisect
import math
from typing import Any

from jaxpaged.sampling.schema.formats import rewrite_format
from jaxpaged.sampling.schema.keys import rewrite_property_names
from jaxpaged.sampling.schema.references import HINTS, UNIONS, Node, Schema, part, types_of
from jaxpaged.sampling.schema.unions import rewrite_unions

_LARGEST = 2**63 - 1024  # llguidance holds a bound as a float64, and then as an int64.
_NUMBERS = (int, float)  # And not bool.
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_BOUNDS = dict.fromkeys(_LOWER, -1) | dict.fromkeys(_UPPER, 1)


def rewritten(given: Node) -> Schema:
    try:
        schema = Schema(given)
        for node in schema.nodes():
            rewrite_property_names(schema, node)
            rewrite_format(node)
            _rewrite_uniqueness(node)
            _rewrite_numbers(node)
        _rewrite_close_bounds(list(schema.nodes()))
        rewrite_unions(schema)  # Only now, since it copies nodes.
        for node in schema.nodes():
            for hint in HINTS:  # Beside a recursive reference, llguidance takes no other keyword.
                node.pop(hint, None)
        _cut_endless(schema)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return schema


def _rewrite_uniqueness(node: Node) -> None:
    """Drops a ``uniqueItems`` that has no effect, and raises if keys would have to differ."""
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    free = part(node, "minProperties", int) - len(part(node, "required", list))
    is_open = node.get("additionalProperties") is not False or node.get("patternProperties")
    if free > 1 and is_open:
        raise ValueError("minProperties could be met by repeating a key: name the keys instead")


def _rewrite_close_bounds(nodes: list[Node]) -> None:
    """Makes a whole exclusive bound inclusive, a little further in, if the other is within 1.

    llguidance would allow the bound itself there. The other bound may be in any node, since
    ``allOf`` and references bring bounds together.
    """
    for (inclusive, exclusive), others, inward in ((_LOWER, _UPPER, 1), (_UPPER, _LOWER, -1)):
        opposite = sorted(
            x[key] * inward for x in nodes for key in others if type(x.get(key)) in _NUMBERS
        )
        for node in nodes:
            # In draft 4, the exclusive keyword is a flag on the inclusive one.
            bound: Any = node.get(inclusive if node.get(exclusive) is True else exclusive)
            if type(bound) not in _NUMBERS or bound % 1:
                continue
            edge = bound * inward
            at = bisect.bisect_right(opposite, edge)
            if at == len(opposite) or (gap := opposite[at] - edge) >= 1:
                continue
            step = 10.0 ** (math.floor(math.log10(gap)) - 9)
            edge = max(edge + step, math.nextafter(edge, math.inf))
            if type(node.get(inclusive)) in _NUMBERS:
                edge = max(edge, node[inclusive] * inward)
            node[inclusive] = edge * inward
            del node[exclusive]


def _rewrite_numbers(node: Node) -> None:
    """Moves bounds inward to the nearest that llguidance holds exactly."""
    for keyword, outward in _BOUNDS.items():
        if not isinstance(bound := node.get(keyword), int | float) or abs(bound) <= 2**53:
            continue
        if bound * outward < -_LARGEST:
            raise ValueError(f"a {keyword} of {bound!s:.30} leaves no number of 64 bits")
        inner = float(max(min(bound, _LARGEST), -_LARGEST))
        if inner * outward > bound * outward:
            inner = math.nextafter(inner, -outward * math.inf)
        node[keyword] = int(inner)
    for value in (node.get("const"), *part(node, "enum", list)):
        if type(value) is int and (abs(value) > _LARGEST or float(value) != value):
            raise ValueError(f"the listed number {value!s:.30} is too long to be held exactly")


def _cut_endless(schema: Schema) -> None:
    """Forbids each definition whose every value holds another, as llguidance would never end."""
    endless = set(schema.definitions)  # Each stays until it is shown to have a finite value.
    while ended := {x for x in endless if not _needs(schema.definitions[x], endless)}:
        endless -= ended
    if _needs(schema.root, endless):
        raise ValueError("it is unsatisfiable, as its required $refs never end or allow nothing")
    for node in schema.nodes():
        if part(node, "$ref", str) in endless:
            node.clear()
            node["allOf"] = [False]


def _needs(node: Any, endless: set[str]) -> bool:
    """Returns whether every value of ``node`` holds a value of an ``endless`` definition."""
    if not isinstance(node, dict):
        return node is False
    types, unions = types_of(node), filter(None, (part(node, x, list) for x in UNIONS))
    return (
        part(node, "$ref", str) in endless
        or any(_needs(x, endless) for x in part(node, "allOf", list))
        or any(all(_needs(x, endless) for x in options) for options in unions)
        or (bool(types) and all(_type_needs(node, name, endless) for name in types))
    )


def _type_needs(node: Node, name: Any, endless: set[str]) -> bool:
    held = []
    if name == "object":
        named, required = part(node, "properties", dict), part(node, "required", list)
        other = True if "patternProperties" in node else node.get("additionalProperties")
        held = [named.get(x, other) for x in required if isinstance(x, str)]
        if part(node, "minProperties", int) > 0:
            options = [*named.values(), *part(node, "patternProperties", dict).values()]
            held.append({"anyOf": [*options, node.get("additionalProperties")]})
    elif name == "array":
        first, rest = part(node, "prefixItems", list), node.get("items")
        if isinstance(rest, list):  # As the drafts before 2020 write a tuple.
            first, rest = rest, node.get("additionalItems")
        held = [*first, rest][: part(node, "minItems", int)]
    return any(_needs(x, endless) for x in held)
