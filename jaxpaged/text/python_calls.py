"""Reads tool calls that are written as Python, and runs none of it."""

import ast
import re

from jaxpaged.text.messages import Json, json_copy

_PIECE = re.compile(
    r"""(?P<raw>[rR])?(?P<quote>"{3}|'{3}|["'])(?P<text>(?:\\.|(?!(?P=quote)).)*+)(?P=quote)?"""
    r"|(?P<word>[\w.-]++)(?P<is_name>(?=\s*+[(=]))?",
    re.DOTALL,
)
_ESCAPE = re.compile(r"""\\[\n\\'"abfnrtvxuUN0-3]|(?P<plain>[\\\n\r])""")
_ESCAPED = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}
_FROM_JSON = {"true": "True", "false": "False", "null": "None"}


def read_python_calls(text: str) -> list[tuple[str, Json]]:
    """Returns the names and arguments in ``[f(a=1), g()]``, or raises ``ValueError``.

    It also takes what templates write and Python would refuse: names such as ``get-time`` and
    ``from``, JSON's constants, and line breaks within a string.
    """
    names: dict[str, str] = {}

    def as_python(piece: re.Match[str]) -> str:
        if piece["is_name"] is not None:
            names[alias := f"_{len(names)}"] = piece["word"]
            return alias
        if piece["word"] or piece["raw"]:
            return _FROM_JSON.get(piece[0], piece[0])
        return _ESCAPE.sub(lambda x: _ESCAPED[x[0]] if x["plain"] else x[0], piece[0])

    def read(call: ast.expr) -> tuple[str, Json]:
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
            raise ValueError("a call is a name with keyword arguments")
        arguments = {names[x.arg or ""]: ast.literal_eval(x.value) for x in call.keywords}
        return names[call.func.id], json_copy("it", arguments)

    try:
        tree = ast.parse(_PIECE.sub(as_python, text.strip()), mode="eval").body
        return [*map(read, tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree])]
    # Python's parser raises MemoryError for an expression that is nested too deeply.
    except (SyntaxError, TypeError, KeyError, MemoryError) as error:
        raise ValueError(f"it is not a list of calls: {error}") from None
