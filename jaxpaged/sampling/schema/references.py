"""A JSON schema in which every reference, however it was written, names one definition."""

import re
from collections.abc import Callable, Iterator
from typing import Any

Node = dict[str, Any]

_PREFIX = "#/$defs/"
_MOST_STEPS = 512  # In expanding a union, whose references may form a cycle.
_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
UNIONS = ("anyOf", "oneOf")
HINTS = {"discriminator", "nullable"}  # OpenAPI's.
_KEPT = {
    *(*_HOLD_SCHEMAS, *_HOLD_SCHEMAS_BY_NAME, *HINTS, "$schema", "$ref", "type", "enum", "const"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "required", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("dependencies", "dependentRequired", "$dynamicRef", "$recursiveRef"),
}


class Schema:
    """A mutable copy of a schema, with no annotations. A broken reference stays as it was."""

    def __init__(self, schema: Node) -> None:
        import referencing.jsonschema

        self.definitions: dict[str, Any] = {}  # By the `$ref` that names each.
        self._references: dict[int, str] = {}  # By the identity of the original.
        self._uncopied: list[tuple[str, Any, Any]] = []
        self._draft = draft = referencing.jsonschema.DRAFT202012
        if isinstance(dialect := schema.get("$schema"), str):
            self._draft = referencing.jsonschema.specification_with(dialect, default=draft)
        resolver = referencing.Registry().resolver_with_root(self._resource(schema))
        self.root: Node = self._copy(schema, resolver)
        while self._uncopied:
            reference, node, resolver = self._uncopied.pop()
            self.definitions[reference] = self._copy(node, resolver)

    def define(self, name: str, node: Any) -> str:
        """Adds a definition, and returns the reference to it."""
        reference = f"{_PREFIX}{len(self.definitions)}-{re.sub(r'[^A-Za-z0-9]', '', name)}"
        self.definitions[reference] = node
        return reference

    def target(self, node: Node) -> Any:
        """Returns what the node's ``$ref`` names, or else ``True``, which allows anything."""
        return self.definitions.get(part(node, "$ref", str), True)

    def options(
        self, listed: list[Any], keywords_of: Callable[[Node], set[str]], unions: set[str]
    ) -> list[Any]:
        """Expands the references and ``unions`` among a union's options. Returns [] if too many."""
        pending = listed[::-1]
        options: list[Any] = []
        for _ in range(_MOST_STEPS):
            if not pending:
                return options
            option = pending.pop()
            keywords = keywords_of(option) if isinstance(option, dict) else set()
            if keywords == {"$ref"} and part(option, "$ref", str) in self.definitions:
                pending.append(self.target(option))
            elif len(keywords) == 1 and keywords <= unions and part(option, min(keywords), list):
                pending += option[min(keywords)][::-1]
            else:
                options.append(option)
        return []

    def nodes(self) -> Iterator[Node]:
        """Yields each subschema once. The caller may change it before its children are read."""
        pending: list[Any] = [self.root]
        seen: dict[int, Node] = {}  # It keeps them alive, so that no id is reused.
        while pending:
            if isinstance(node := pending.pop(), dict) and id(node) not in seen:
                yield seen.setdefault(id(node), node)
                pending.append(self.target(node))
                _map_subschemas(node, pending.append)

    def as_json(self) -> Node:
        used = {part(node, "$ref", str) for node in self.nodes()}
        named = {x.removeprefix(_PREFIX): y for x, y in self.definitions.items() if x in used}
        return self.root | {"$defs": named}

    def _resource(self, node: Node) -> Any:
        has_bad_id = any(not isinstance(node.get(x, ""), str) for x in ("$id", "id"))
        return self._draft.create_resource({} if has_bad_id else node)

    def _copy(self, node: Any, resolver: Any) -> Any:
        """Copies a node. ``resolver`` is already in the scope of the node's own ``$id``."""

        def copy_part(part: Any) -> Any:
            if not isinstance(part, dict):
                return part
            return self._copy(part, resolver.in_subresource(self._resource(part)))

        if not isinstance(node, dict):
            return node
        copy = {name: x for name, x in node.items() if name in _KEPT}
        if isinstance(reference := copy.get("$ref"), str):
            copy["$ref"] = self._followed(reference, resolver)
        return _map_subschemas(copy, copy_part)

    def _followed(self, reference: str, resolver: Any) -> str:
        from referencing.exceptions import Unresolvable

        try:
            found = resolver.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):  # It assumes a valid schema.
            return reference
        if (key := id(found.contents)) not in self._references:
            self._references[key] = self.define(reference.rpartition("/")[2], True)
            self._uncopied.append((self._references[key], found.contents, found.resolver))
        return self._references[key]


def part(node: Node, keyword: str, kind: type) -> Any:
    """Returns a keyword's value, or an empty ``kind`` if it is absent or of another type."""
    return node[keyword] if isinstance(node.get(keyword), kind) else kind()


def types_of(node: Node) -> list[Any]:
    return [node["type"]] if isinstance(node.get("type"), str) else part(node, "type", list)


def _map_subschemas(node: Node, change: Callable[[Any], Any]) -> Node:
    changed = dict(node)
    for keyword, value in node.items():
        if keyword in _HOLD_SCHEMAS:
            changed[keyword] = [*map(change, value)] if isinstance(value, list) else change(value)
        elif keyword in _HOLD_SCHEMAS_BY_NAME and isinstance(value, dict):
            changed[keyword] = {name: change(x) for name, x in value.items()}
    return changed
