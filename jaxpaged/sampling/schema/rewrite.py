"""Brings a schema to the keywords that llguidance has. Every reply still conforms to the given one.

What has no such form is refused, here or by llguidance, and is never approximated.
"""

import math

from jaxpaged.sampling.schema.formats import rewrite_format
from jaxpaged.sampling.schema.keys import rewrite_property_names
from jaxpaged.sampling.schema.recursion import cut_endless
from jaxpaged.sampling.schema.references import HINTS, Node, Schema, part
from jaxpaged.sampling.schema.unions import rewrite_unions

_LARGEST = 2**63 - 1024  # llguidance holds a bound as a float64, and then as an int64.
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}


def rewritten(given: Node) -> Schema:
    try:
        schema = Schema(given)
        for node in schema.nodes():
            rewrite_property_names(schema, node)
            rewrite_format(node)
            _rewrite_uniqueness(node)
            _rewrite_numbers(node)
        rewrite_unions(schema)  # Only now, since it copies nodes.
        for node in schema.nodes():
            for hint in HINTS:  # Beside a recursive reference, llguidance takes no other keyword.
                node.pop(hint, None)
        cut_endless(schema)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return schema


def _rewrite_uniqueness(node: Node) -> None:
    """A grammar cannot remember which items or keys it has had."""
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    free = part(node, "minProperties", int) - len(part(node, "required", list))
    is_open = node.get("additionalProperties") is not False or node.get("patternProperties")
    if free > 1 and is_open:
        raise ValueError("minProperties could be met by repeating a key: name the keys instead")


def _rewrite_numbers(node: Node) -> None:
    """Bounds move inward to the nearest that llguidance holds exactly."""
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
