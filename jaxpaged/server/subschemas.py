"""Makes a client's JSON schema part of a larger one, and closes its objects on the way.

In JSON Schema an object may have any other property unless it says not, and a constrained model
takes that freedom to invent arguments.
"""

from collections.abc import Iterable
from typing import Any

from jaxpaged.sampling.schema.references import UNIONS, Schema, part
from jaxpaged.text.messages import Json

MAX_STEPS = 2**18  # References can make the work grow much faster than a schema's length.

# These hold schemas for the parts of a value: by name, or as one schema or a list.
_BY_NAME = ("properties", "patternProperties")
_INNER = ("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames")
_ALLOW_MORE = ("additionalProperties", "unevaluatedProperties", "propertyNames")
_STRUCTURAL = {*_BY_NAME, *_INNER, *_ALLOW_MORE, "required"}

Peers = dict[int, Json]  # Schemas that describe one value together, by their `id`.


class Subschemas:
    """The parts of a larger schema. They refer only to ``definitions``, which is its ``$defs``."""

    def __init__(self) -> None:
        self.definitions: Json = {}
        self._steps = 0

    def add(self, schema: Json) -> Json:
        """Returns a copy in which an object has only its listed properties, unless it says so."""
        self._schema = Schema(schema)
        self._names: dict[tuple[int, frozenset[int]], str] = {}  # By a target and its peers.
        return self._copy(self._schema.root, {})

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise ValueError(
                "the schemas of these tools are too large: give fewer, or simpler ones"
            )

    def _copy(self, node: Any, peers: Peers) -> Any:
        """Returns a closed copy of ``node``.

        ``peers`` describe the same value from outside, as the other parts of an ``allOf`` do.
        What they declare counts as declared here, or two closed parts would exclude each other.
        What is malformed is copied as it is, for the grammar's compiler to refuse.
        """
        if not isinstance(node, dict):
            return node
        all_peers = peers | self._structural([node])
        self._spend(len(node) * (1 + len(all_peers)))
        others = [x for x in all_peers.values() if x is not node]
        copy = {keyword: x for keyword, x in node.items() if keyword != "$schema"}
        for keyword, value in copy.items():
            if keyword in _BY_NAME and isinstance(value, dict):
                copy[keyword] = {name: self._inner(node, others, keyword, name) for name in value}
            elif keyword in _INNER and isinstance(value, list):
                copy[keyword] = [self._inner(node, others, keyword, i) for i in range(len(value))]
            elif keyword in _INNER:
                copy[keyword] = self._inner(node, others, keyword)
            elif keyword == "allOf" and isinstance(value, list):
                copy[keyword] = [self._copy(x, self._without(all_peers, [x])) for x in value]
            elif keyword in UNIONS and isinstance(value, list):
                outside = self._without(all_peers, value)
                copy[keyword] = [self._copy(x, outside) for x in value]
            elif keyword == "$ref":
                target = self._target(node)
                copy[keyword] = self._define(target, self._without(all_peers, [target]))
        return _closed(copy, list(all_peers.values()))

    def _inner(self, node: Json, others: list[Json], *path: str | int) -> Any:
        self._spend(len(others))
        return self._copy(_at(node, path), self._structural(_at(x, path) for x in others))

    def _define(self, target: Any, peers: Peers) -> str:
        if (key := (id(target), frozenset(peers))) not in self._names:
            name = self._names[key] = str(len(self.definitions))
            self.definitions[name] = None  # So that those which it refers to take other names.
            self.definitions[name] = self._copy(target, peers)
        return f"#/$defs/{self._names[key]}"

    def _without(self, peers: Peers, nodes: list[Any]) -> Peers:
        self._spend(len(peers))
        inside = self._structural(nodes)
        return {key: x for key, x in peers.items() if key not in inside}

    def _structural(self, nodes: Iterable[Any]) -> Peers:
        """Returns the schemas, among these and all they combine, that describe a value's parts."""
        seen: Peers = {}
        pending = list(nodes)[::-1]
        while pending:
            self._spend(1)
            if isinstance(node := pending.pop(), dict) and id(node) not in seen:
                seen[id(node)] = node
                combined = [x for name in ("allOf", *UNIONS) for x in part(node, name, list)]
                pending += combined[::-1] + ([self._target(node)] if "$ref" in node else [])
        return {key: x for key, x in seen.items() if not _STRUCTURAL.isdisjoint(x)}

    def _target(self, node: Json) -> Any:
        if str(node["$ref"]) not in self._schema.definitions:
            raise ValueError(f"the $ref {node['$ref']!r:.80} names no part of its own schema")
        return self._schema.target(node)


def _closed(schema: Json, all_peers: list[Json]) -> Json:
    allows_more = any(x.get(name, False) is not False for x in all_peers for name in _ALLOW_MORE)
    lists_properties = isinstance(schema.get("properties"), dict)
    if allows_more or not lists_properties or "additionalProperties" in schema:
        return schema
    required = [name for x in all_peers for name in part(x, "required", list)]
    for keyword, more in (("properties", required), ("patternProperties", [])):
        declared = [name for x in all_peers for name in part(x, keyword, dict)] + more
        own = part(schema, keyword, dict)
        if added := {name: True for name in map(str, declared) if name not in own}:
            schema[keyword] = own | added
    return schema | {"additionalProperties": False}


def _at(value: Any, path: Iterable[str | int]) -> Any:
    """Returns what a path of keys and indexes leads to, or ``None``."""
    for step in path:
        if isinstance(step, int):
            value = value[step] if isinstance(value, list) and step < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value
