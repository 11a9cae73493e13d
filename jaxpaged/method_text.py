"""Reads a policy or a drafter as Python spells it, or as ``module:name``. No text is run."""

import ast
import os
import pkgutil
import re
import sys
from typing import Any

import jaxpaged as jp

# The top-level modules that such texts have named, which Ray's workers need too.
named_modules: set[str] = set()

_SHORT = {"keep-window": "KeepWindow()", "keep-all": "KeepAll()"}
_METHOD_MODULES = ("jaxpaged.methods.", jp.KeepAll.__module__)
_OWN = re.compile(r"""(?<![\w."'])[A-Za-z_][\w.]*:[A-Za-z_][\w.]*""")
_EXAMPLE = "'TopTokens(256, SnapKV(), interval=64)' or module:name"
_KEEP = "keep"
_DRAFTERS = "NGram", "Draft"
_DRAFTER_NAME = re.compile(r"\s*(?:jp\.)?(ngram|draft)\s*(?=\(|$)", re.IGNORECASE)
_STRING = r"""("[^"]*"|'[^']*')"""


class _Misspelled(ValueError):
    """The text is not the Python that a flag takes."""


def parse(text: str, keep: float | None = None) -> Any:
    """Returns the policy. A class that is named with no brackets is made with its defaults.

    In a sweep, the name ``keep`` stands for that number.
    """
    return _evaluate(*_tree_of(text), keep)


def parse_drafter(text: str) -> Any:
    """Reads ``--speculate``: ``ngram``, Python's spelling, ``module:name``, or a draft's name."""
    if os.path.exists(text) and text != "ngram":
        return jp.Draft(text)
    if named := _DRAFTER_NAME.match(text):
        [name] = [x for x in _DRAFTERS if x.lower() == named[1].lower()]
        code = name + text[named.end() :]
    elif text.strip() and not _OWN.match(text):
        return jp.Draft(text)
    else:
        code = text
    try:
        return parse(code)
    except _Misspelled:
        raise ValueError(
            f"{text!r:.80} is not a source of guesses, such as ngram, 'NGram(4)', a model's name, "
            "'Draft(\"owner/name\", 6)' or module:name"
        ) from None


def uses_keep(text: str) -> bool:
    tree, _ = _tree_of(text)
    return any(isinstance(node, ast.Name) and node.id == _KEEP for node in ast.walk(tree))


def _tree_of(text: str) -> tuple[ast.expr, dict[str, str]]:
    """Returns a text's syntax, and the ``module:name`` that each made-up name in it stands for."""
    own: dict[str, str] = {}

    def stand_in(match: re.Match[str]) -> str:
        if match[1]:  # A string is left as it is.
            return match[0]
        own[name := f"own_{len(own)}"] = match[0]
        return name

    source = re.sub(f"{_STRING}|{_OWN.pattern}", stand_in, _SHORT.get(text, text))
    try:
        return ast.parse(source.strip(), mode="eval").body, own
    except (SyntaxError, RecursionError, MemoryError):
        raise _Misspelled(f"{text!r:.80} is not a policy, such as {_EXAMPLE}") from None


def _evaluate(node: ast.expr, own: dict[str, str], keep: float | None) -> Any:
    def value_of(part: ast.expr) -> Any:
        return _evaluate(part, own, keep)

    match node:
        case ast.Call(func=function, args=arguments, keywords=keywords):
            named = {str(x.arg): value_of(x.value) for x in keywords}
            return _look_up(function, own)(*map(value_of, arguments), **named)
        case ast.Name(id=name) if name == _KEEP and keep is not None:
            return keep
        case ast.Name() | ast.Attribute():
            found = _look_up(node, own)
            return found() if isinstance(found, type) else found
        case ast.List(elts=items):
            return list(map(value_of, items))
        case ast.Dict(keys=keys, values=values):
            return {_literal(k): value_of(x) for k, x in zip(keys, values, strict=True)}
        case _:
            return _literal(node)


def _literal(node: Any) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise _Misspelled(f"write numbers, strings, lists and names, as in {_EXAMPLE}") from None


def _look_up(node: ast.expr, own: dict[str, str]) -> Any:
    name = ast.unparse(node).removeprefix("jp.").removeprefix("scores.")
    if name in own:
        return _import(own[name])
    if name in _DRAFTERS:
        return getattr(jp, name)
    built_in = {
        export: found
        for module in (jp, jp.scores)
        for export in module.__all__
        if isinstance(found := getattr(module, export), type)
        and found.__module__.startswith(_METHOD_MODULES)
    }
    if name not in built_in:
        raise ValueError(
            f"{name!r:.80} is not module:name, or one of {', '.join([*_SHORT, *built_in])}"
        )
    return built_in[name]


def _import(name: str) -> Any:
    if os.getcwd() not in sys.path:  # As `python -m` would have it, but behind what is installed.
        sys.path.append(os.getcwd())
    named_modules.add(re.split("[.:]", name)[0])
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError, SyntaxError) as error:
        raise ValueError(f"cannot import {name} ({error})") from None
