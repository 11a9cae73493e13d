"""Finds definitions whose every value would contain another, which llguidance lets run for ever."""

from typing import Any

from jaxpaged.sampling.schema.references import Node, Schema, part


def cut_endless(schema: Schema) -> None:
    """Forbids every use of an endless definition. Raises if that leaves no reply."""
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
    types = [node["type"]] if isinstance(node.get("type"), str) else part(node, "type", list)
    unions = filter(None, (part(node, "anyOf", list), part(node, "oneOf", list)))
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
