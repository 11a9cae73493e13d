"""Finds a schema whose every value would contain another, which llguidance lets run for ever."""

from typing import Any


def is_endless(schema: dict[str, Any]) -> bool:
    """For a valid schema. A reference that is not a plain path from the root is taken to end."""
    endless = _local_targets(schema)  # Each, until it is shown to have a finite value.
    while ended := [path for path, target in endless.items() if not _needs(target, endless)]:
        if "#" in ended:
            return False
        for path in ended:
            del endless[path]
    return True


def _local_targets(schema: dict[str, Any]) -> dict[str, Any]:
    targets = {"#": schema}
    for section in ("$defs", "definitions"):
        if isinstance(definitions := schema.get(section), dict):
            targets |= {f"#/{section}/{name}": target for name, target in definitions.items()}
    return targets


def _needs(node: Any, paths: dict[str, Any]) -> bool:
    """Whether every value of ``node`` holds a value of one of ``paths``."""
    if not isinstance(node, dict) or ("$id" in node and node is not paths["#"]):
        return False  # Under another $id, a path means something else.

    def part(keyword: str, kind: type) -> Any:  # llguidance never checks an unused definition.
        return node[keyword] if isinstance(node.get(keyword), kind) else kind()

    required = list(part("allOf", list))
    if node.get("type") == "object":
        names = part("required", list)
        required += [child for name, child in part("properties", dict).items() if name in names]
    if node.get("type") == "array" and part("minItems", int) > len(part("prefixItems", list)):
        required.append(node.get("items"))
    alternatives = part("anyOf", list) or part("oneOf", list)
    return (
        part("$ref", str) in paths
        or any(_needs(child, paths) for child in required)
        or (bool(alternatives) and all(_needs(child, paths) for child in alternatives))
    )
