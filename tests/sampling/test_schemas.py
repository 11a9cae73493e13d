"""Schemas as pydantic writes them. Replies are random walks through the mask."""

import datetime
import enum
import fractions
import ipaddress
import json
import random
import uuid
import zoneinfo
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Field

from jaxpaged import SamplingParams as P
from jaxpaged.sampling.grammar import allowed_tokens
from tests.sampling.helpers import ids_of, new_sample, text_of
from tests.text.test_text import EOS

CLOSING = set(ids_of('"]}'))


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Literal[Colour.RED] = Colour.RED


class BlueCat(BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Literal[Colour.BLUE] = Colour.BLUE


class Tree(BaseModel):
    kind: Literal["tree", "bush"] = "tree"
    holds: Annotated["Tree | Cat", Field(discriminator="kind", deprecated=True)]


CATS = Annotated[Cat | BlueCat, Field(discriminator="colour")]
UUID = "12345678-9abc-4def-8123-456789abcdef"


def allowed(sample):
    [words] = allowed_tokens({0: sample.matcher}, 1)
    assert sample.matcher.error is None
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")).tolist()


def can_say(schema, text):
    sample = new_sample(P(json_schema=schema, max_tokens=999))
    for token in [*ids_of(text), EOS]:
        if not sample.finish_reason and token in allowed(sample):
            sample.append(token)
        elif not sample.finish_reason:
            return False
    return text_of(sample) == text


def walks(schema, count=5):
    rng = random.Random(0)
    for _ in range(count):
        sample = new_sample(P(json_schema=schema, max_tokens=999))
        while not sample.finish_reason:
            tokens = allowed(sample)
            closing = sorted(CLOSING.intersection(tokens))
            sample.append(rng.choice(closing if closing and rng.random() < 0.6 else tokens))
        yield text_of(sample)


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        (Path, "/a b.txt"),
        (bytes, "any"),
        (pydantic.SecretStr, "any"),
        (pydantic.UUID4, UUID),
        (pydantic.Base64Bytes, "YWI="),
        (fractions.Fraction, "-1/3"),
        (zoneinfo.ZoneInfo, "UTC"),
        (pydantic.IPvAnyAddress, "fe80::1"),
        (pydantic.IPvAnyInterface, "10.1.2.3/8"),
        (ipaddress.IPv4Network, "172.16.0.0/12"),
        (ipaddress.IPv6Network, "fe80::/10"),
        (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], -(2**62)),
        (Annotated[float, Field(gt=0, lt=1e300)], 0.5),
        (Annotated[set[bool], Field(max_length=1)], [True]),
        (dict[Colour, bool], {"red": True, "blue": False}),
        (Annotated[dict[Literal["x", "y"], None], Field(min_length=1)], {"y": None}),
        (dict[uuid.UUID, None], {UUID: None}),
        (dict[datetime.date, None], {"2024-02-29": None}),
        (dict[Annotated[str, Field(max_length=2)], None], {"ab": None}),
        (dict[Path, None], {"/a": None}),
        (CATS, {"colour": "blue"}),
        (Tree, {"holds": {"kind": "bush", "holds": {"kind": "cat"}}}),
        (Annotated[CATS | Tree, Field(discriminator="kind")], {"kind": "cat", "colour": "red"}),
    ],
    ids=range(23),
)
def test_what_pydantic_asks_for_is_what_it_gets(kind, example):
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema()
    assert can_say(schema, json.dumps(example))
    validator = jsonschema.Draft202012Validator(schema)
    for text in walks(schema):
        adapter.validate_json(text)
        validator.validate(json.loads(text))


def test_the_keys_of_an_enum_of_numbers_are_their_digits():
    adapter = pydantic.TypeAdapter(dict[enum.IntEnum("Size", "SMALL LARGE"), None])
    assert {key for x in walks(adapter.json_schema(), 30) for key in adapter.validate_json(x)} == {
        1,
        2,
    }


@pytest.mark.parametrize(
    "endless",
    [
        {"$ref": "#/$defs/x"},
        {"type": "array", "prefixItems": [{"$ref": "#/$defs/x"}], "minItems": 1},
        False,
    ],
)
def test_an_optional_part_that_could_never_end_is_never_begun(endless):
    properties = {"a": {"$ref": "#/$defs/x"}, "b": {"type": "null"}}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    replies = map(json.loads, walks(schema | {"$defs": {"x": endless}}, 30))
    assert {key for reply in replies for key in reply} == {"b"}


def test_a_wide_part_does_not_fail_when_the_reply_reaches_it():
    wide = {"type": "object", "properties": {str(x): {"type": "null"} for x in range(520)}}
    assert can_say({"type": "array", "items": wide}, '[{"519":null}]')


def test_a_pattern_whose_every_token_would_take_seconds_is_refused():
    for options in ({"regex": "(.{0,300}a){30}"}, {"json_schema": {"pattern": ".{0,999}a" * 20}}):
        with pytest.raises(ValueError, match="repeats in ranges"):
            P(**options)
    P(regex=r"([a-z]{1,63}\.){1,127}[{1,999}]{99}")
    P(regex=".{0,99999}a.{0,99999}")


@pytest.mark.parametrize(
    ("bounds", "edge", "inside"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0", "0.0001"),
        ({"exclusiveMinimum": 0, "exclusiveMaximum": 1e-12}, "0", "0.0000000000001"),
        ({"exclusiveMinimum": 1, "allOf": [{"maximum": 1.5}]}, "1", "1.5"),
        ({"minimum": 1, "exclusiveMinimum": True, "maximum": 1.5}, "1", "1.25"),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, "-0", "-0.001"),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, "-1", "-1.5"),
    ],
)
def test_an_exclusive_bound_is_excluded_however_near_the_other_is(bounds, edge, inside):
    def allows(text):
        state, ids = (
            new_sample(P(json_schema={"type": "number"} | bounds)).matcher.state,
            ids_of(text),
        )
        return state.try_consume_tokens(ids) == len(ids) and state.is_accepting()

    assert allows(inside) and not allows(edge) and not allows(edge + ".0")
