"""Gives the arguments of a call their types, where a model writes them all as bare text."""

import json
from collections.abc import Mapping
from typing import Any

from jaxpaged.sampling.schema.references import Schema
from jaxpaged.sampling.schema.values import Values, values_of_property
from jaxpaged.text.messages import Json

_PYTHON = {"True": "true", "False": "false", "None": "null"}  # As the template writes these.


def typed_arguments(texts: Mapping[str, str], parameters: Any) -> Json:
    schema = Schema(parameters if isinstance(parameters, dict) else {})
    return {
        name: _typed(text, values_of_property(schema, schema.root, name))
        for name, text in texts.items()
    }


def _typed(text: str, allowed: Values) -> Any:
    """Parses a text as the schema allows. If that allows both, a number must lose no character."""
    try:
        value = json.loads(_PYTHON.get(text.strip(), text))
        written = json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    if ("string", text) in allowed.listed or allowed.types == {"string"}:
        return text
    if not allowed.has(text):
        return value if allowed.has(value) or "string" not in allowed.types else text
    is_lossy = isinstance(value, str) or (type(value) in (int, float) and written != text)
    return value if allowed.has(value) and not is_lossy else text
