"""Brings a schema to the keywords that llguidance has. Every reply still conforms to the given one.

What has no such form is refused, here or by llguidance, and is never approximated.
"""

import bisect
import math
from typing import Any

from jaxpaged.sampling.schema.formats import rewrite_format
from jaxpaged.sampling.schema.keys import rewrite_property_names
from jaxpaged.sampling.schema.recursion import cut_endless
from jaxpaged.sampling.schema.references import HINTS, Node, Schema, part
from jaxpaged.sampling.schema.unions import rewrite_unions

_LARGEST = 2**63 - 1024  # llguidance holds a bound as a float64, and then as an int64.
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
        cut_endless(schema)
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
            x[key] * inward for x in nodes for key in others if _is_number(x.get(key))
        )
        for node in nodes:
            # In draft 4, the exclusive keyword is a flag on the inclusive one.
            bound: Any = node.get(inclusive if node.get(exclusive) is True else exclusive)
            if not _is_number(bound) or bound % 1:
                continue
            edge = bound * inward
            at = bisect.bisect_right(opposite, edge)
            if at == len(opposite) or (gap := opposite[at] - edge) >= 1:
                continue
            step = 10.0 ** (math.floor(math.log10(gap)) - 9)
            edge = max(edge + step, math.nextafter(edge, math.inf))
            if _is_number(node.get(inclusive)):
                edge = max(edge, node[inclusive] * inward)
            node[inclusive] = edge * inward
            del node[exclusive]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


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
