"""Which replies the grammar of calls allows, and how they are read back. It needs no model."""

import json
import time
from typing import Annotated, Literal

import pydantic
import pytest

import jaxpaged as jp
from jaxpaged.sampling.grammar import GrammarCompiler
from jaxpaged.server.forced_calls import calls_schema, read_calls
from tests.server import checkpoint
from tests.text.test_text import EOS

COMPILER = GrammarCompiler(checkpoint.tokenizer_json(), checkpoint.CALL + 1, [EOS])
INTEGER = {"type": "integer"}


def having(**properties):
    return {"type": "object", "properties": properties}


def tool(parameters, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def allows(form, value):
    matcher = COMPILER.compile(jp.SamplingParams(json_schema=form)).start.deep_copy()
    ids = [byte + 2 for byte in json.dumps(value).encode()]
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")] | None = None
    by_name: dict[str, Dog] = {}
    next: "Home | None" = None


A, B, DOG = having(a=INTEGER), having(b=INTEGER), {"kind": "dog"}
BASE = {"$defs": {"A": A}}
TO_A = {"$ref": "#/$defs/A"}
# A function's parameters, arguments that they allow, and arguments that they do not.
PARAMETERS = {
    "none": (None, [{}], [{"x": 1}]),
    "an empty list": (having(), [{}], [{"x": 1}]),
    "only a type": ({"type": "object"}, [{}], [{"x": 1}]),
    "flat": (A, [{}, {"a": 1}], [{"a": 1, "x": 1}, {"a": "1"}]),
    "only required": ({"required": ["a"]}, [{"a": [1]}], [{"a": 1, "x": 1}]),
    "nested": (having(o=A), [{"o": {"a": 1}}], [{"o": {"x": 1}}]),
    "any object": (having(o={"type": "object"}), [{"o": {"x": 1}}], [{"x": 1}]),
    "in lists": (
        having(l={"prefixItems": [A], "items": B}),
        [{"l": [{"a": 1}, {"b": 1}]}],
        [{"l": [{"b": 1}]}, {"l": [{}, {"a": 1}]}],
    ),
    "more allowed": (
        having(o=A) | {"additionalProperties": True},
        [{"x": 1}],
        [{"o": {"x": 1}}],
    ),
    "more of a kind": ({"additionalProperties": A}, [{"x": {"a": 1}}], [{"x": {"b": 1}}]),
    "by pattern": (A | {"patternProperties": {"^p": B}}, [{"p": {}}], [{"x": 1}, {"p": {"a": 1}}]),
    "a union": ({"anyOf": [A, B]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}, {"x": 1}]),
    "a union beside properties": (
        having(o=having(k=INTEGER) | {"anyOf": [A, B]}),
        [{"o": {"k": 1, "a": 1}}, {"o": {"k": 1, "b": 1}}],
        [{"o": {"k": 1, "a": 1, "b": 1}}, {"o": {"x": 1}}],
    ),
    "a base both alone and extended": (
        having(o=TO_A, p={"allOf": [TO_A, B]}, q=TO_A | B) | BASE,
        [{"o": {"a": 1}, "p": {"a": 1, "b": 1}}, {"q": {"a": 1, "b": 1}}],
        [{"o": {"b": 1}}, {"p": {"x": 1}}, {"q": {"x": 1}}, {"p": {"b": "1"}}],
    ),
    "a property in two parts": (
        {"allOf": [having(o=A), having(o=B)]},
        [{"o": {"a": 1, "b": 1}}],
        [{"o": {"x": 1}}],
    ),
    "the root again": (having(o={"$ref": "#"}), [{"o": {"o": {}}}], [{"o": {"o": {"x": 1}}}]),
    "other references": (
        having(
            o=A | {"$anchor": "here"},
            p={"$ref": "#here"},
            q={"$ref": "#/properties/o"},
            r={"$ref": "urn:f#/definitions/a~1b%20c"},
        )
        | {"$id": "urn:f", "definitions": {"a/b c": A}},
        [{name: {"a": 1} for name in "opqr"}],
        [{name: {"x": 1}} for name in "opqr"],
    ),
    "keywords as data": (
        having(properties=A, description={"const": A | TO_A}),
        [{"properties": {"a": 1}, "description": A | TO_A}],
        [{"properties": {"x": 1}}, {"additionalProperties": 1}],
    ),
    "pydantic's": (
        Home.model_json_schema(),
        [{"pet": {"kind": "cat", "lives": 9}, "by_name": {"x": DOG}, "next": {"pet": DOG}}],
        [{"pet": DOG | {"lives": 9}}, {"by_name": {"x": DOG | {"x": 1}}}, {"next": {"x": 1}}],
    ),
}


@pytest.mark.parametrize("case", PARAMETERS)
def test_a_call_has_only_declared_arguments(case):
    parameters, good, bad = PARAMETERS[case]
    other = tool(having(o=TO_A) | {"$defs": {"A": B}}, "g")  # Its names must not be mixed up.
    form = calls_schema([other, tool(parameters)], parallel=False)
    allowed = [x for x in good + bad if allows(form, {"name": "f", "arguments": x})]
    assert allowed == good


def test_schemas_that_cannot_be_followed_are_refused_at_once():
    with pytest.raises(ValueError, match="#/nowhere"):
        calls_schema([tool(having(o={"$ref": "#/nowhere"}))], parallel=False)
    start = time.process_time()
    with pytest.raises(ValueError, match="too large"):
        calls_schema([tool({"allOf": [having() for _ in range(5000)]})], parallel=False)
    assert time.process_time() - start < 2


def test_a_compiled_grammar_is_shared_only_within_a_salt():
    first, again, other = (COMPILER.compile(jp.SamplingParams(regex="a"), x) for x in "aab")
    assert first is again is not other


@pytest.mark.parametrize("parallel", [False, True])
def test_forced_calls_are_read_once_they_are_whole(parallel):
    call, form = {"name": "f", "arguments": {"a": 1}}, calls_schema([tool(A)], parallel)
    assert (allows(form, [call, call]), allows(form, call)) == (parallel, not parallel)
    text = json.dumps([call, call] if parallel else call)
    calls = [x["function"] for x in read_calls(text)["tool_calls"]]
    assert calls == [{"name": "f", "arguments": '{"a": 1}'}] * (1 + parallel)
    assert read_calls(text[:-1]) == {"content": text[:-1]}
