"""Turns a ``oneOf`` into an ``anyOf``, which a grammar can hold, where no value fits two options.

Objects that differ in a tag are told apart only if they have it, so the tag becomes required.
"""

import itertools
from typing import Any

from jaxpaged.sampling.schema.references import HINTS, UNIONS, Node, Schema, part
from jaxpaged.sampling.schema.values import NOTHING, Values, values_of

# By an option's identity and the tags that it needs: the option, and the reference to its copy.
_Copies = dict[tuple[int, frozenset[str]], tuple[Node, str]]


def rewrite_unions(schema: Schema) -> None:
    copies: _Copies = {}
    for node in schema.nodes():
        _rewrite(schema, node, copies)


def _rewrite(schema: Schema, node: Node, copies: _Copies) -> None:
    options = schema.options(part(node, "oneOf", list), lambda x: x.keys() - HINTS, {*UNIONS})
    if "anyOf" in node or not options:
        return
    allowed = values_of(schema, {"type": node.get("type")})
    values = [values_of(schema, option).intersect(allowed) for option in options]
    tags = [_tags(schema, option) for option in options]
    preferred = part(part(node, "discriminator", dict), "propertyName", str)
    required: list[set[str]] = [set() for _ in options]
    for one, other in itertools.combinations(range(len(options)), 2):
        if (shared := values[one].intersect(values[other])) == NOTHING:
            continue
        mine, theirs = tags[one], tags[other]
        telling = [x for x in mine if x in theirs and mine[x].intersect(theirs[x]) == NOTHING]
        if shared.types != {"object"} or not telling:
            return
        for index in (one, other):
            required[index].add(preferred if preferred in telling else telling[0])
    del node["oneOf"]
    node["anyOf"] = [_requiring(schema, *x, copies) for x in zip(options, required, strict=True)]


def _tags(schema: Schema, option: Any) -> dict[str, Values]:
    """Returns the option's properties that take only listed values."""
    named = part(option, "properties", dict) if isinstance(option, dict) else {}
    each = {name: values_of(schema, x) for name, x in named.items()}
    return {name: values for name, values in each.items() if not values.open_types}


def _requiring(schema: Schema, option: Any, names: set[str], copies: _Copies) -> Any:
    """Returns the option with ``names`` required, by reference, since it may hold its own union."""
    if not isinstance(option, dict):
        return option
    if (key := (id(option), frozenset(names))) not in copies:
        required = part(option, "required", list)
        added = sorted(name for name in names if name not in required)
        copy = option | {"required": required + added} if added else option
        copies[key] = option, schema.define("option", copy)
    return {"$ref": copies[key][1]}
