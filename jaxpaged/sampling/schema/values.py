"""What a schema allows, as far as its types and its listed values show."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxpaged.sampling.schema.references import UNIONS, Node, Schema, part, types_of

_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}
_TYPES |= {list: "array", dict: "object"}


class Values(NamedTuple):
    """A superset of the values that a schema allows. An integer counts as a number."""

    open_types: frozenset[str] = frozenset()  # Any value of these,
    listed: frozenset[tuple[str, Any]] = frozenset()  # and these scalars, each with its type.

    @classmethod
    def of(cls, value: Any) -> "Values":
        if isinstance(value, list | dict):
            return cls(frozenset([_TYPES[type(value)]]))
        return cls(listed=frozenset([(_TYPES[type(value)], value)]))

    @property
    def types(self) -> frozenset[str]:
        return self.open_types | {name for name, _ in self.listed}

    def has(self, value: Any) -> bool:
        return self.intersect(Values.of(value)) != NOTHING

    def intersect(self, other: "Values") -> "Values":
        mine = {x for x in self.listed if x in other.listed or x[0] in other.open_types}
        theirs = {x for x in other.listed if x[0] in self.open_types}
        return Values(self.open_types & other.open_types, frozenset(mine | theirs))


ANYTHING, NOTHING = Values(frozenset(_TYPES.values())), Values()


def values_of(schema: Schema, node: Any) -> Values:
    def own(node: Node) -> Values:
        found = ANYTHING
        names = {"number" if x == "integer" else str(x) for x in types_of(node)}
        if names and names <= ANYTHING.open_types:
            found = Values(frozenset(names | {"null"} if node.get("nullable") is True else names))
        if "const" in node:
            found = found.intersect(Values.of(node["const"]))
        if isinstance(node.get("enum"), list):
            found = found.intersect(_union([*map(Values.of, node["enum"])]))
        return found

    return _combined(schema, node, own)


def values_of_property(schema: Schema, name: str) -> Values:
    def own(node: Node) -> Values:
        other = True if "patternProperties" in node else node.get("additionalProperties", True)
        return values_of(schema, part(node, "properties", dict).get(name, other))

    return _combined(schema, schema.root, own)


def _combined(schema: Schema, root: Any, own: Callable[[Node], Values]) -> Values:
    """Combines each node's ``own`` values through references, intersections and unions."""
    known: dict[int, Values] = {}

    def visit(node: Any) -> Values:
        if not isinstance(node, dict):
            return NOTHING if node is False else ANYTHING
        if id(node) not in known:
            known[id(node)] = ANYTHING  # For a cycle.
            found = own(node)
            for other in (schema.target(node), *part(node, "allOf", list)):
                found = found.intersect(visit(other))
            for options in filter(None, (part(node, x, list) for x in UNIONS)):
                found = found.intersect(_union([*map(visit, options)]))
            known[id(node)] = found
        return known[id(node)]

    return visit(root)


def _union(options: list[Values]) -> Values:
    types = frozenset(name for option in options for name in option.open_types)
    return Values(types, frozenset(x for option in options for x in option.listed))
