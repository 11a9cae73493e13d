import json
import re

import jsonschema
import numpy as np
import pytest

from jaxpaged import SamplingParams as P
from jaxpaged.sampling.grammar import GrammarCompiler, allowed_tokens
from tests.sampling.helpers import (
    GRAMMARS,
    ROWS,
    TOKENIZER,
    TOKENIZER_SIZE,
    VOCAB,
    decode,
    draw,
    generate,
    ids_of,
    new_sample,
    random_logits,
    text_of,
)
from tests.text.test_text import BOS, EOS, definition

NODE = {"$ref": "#/$defs/node"}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-z]{1,4}$"},
        "age": {"type": "integer", "minimum": -5, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": [True, None, "é😀"]}},
}


def holding(successor, required=("next",)):
    node = {"type": "object", "properties": {"next": successor}, "required": list(required)}
    return node | {"additionalProperties": False}


def linked(successor, required=("next",)):
    return {"$defs": {"node": holding(successor, required)}, **NODE}


BY_OTHER_POINTERS = holding(holding({"$ref": "#/properties/next"}))
NO_OTHER_KEY = {"patternProperties": {"^next$": {}}}
CHOICES = ["yes", "yes sir", "é😀", 'a "b" | \\ /\n\x7f', "<eos>"]


def replies(end_tokens=(EOS,), **options):
    params = P(max_tokens=500, **options)
    samples = generate([new_sample(params, index=i, end_tokens=end_tokens) for i in range(ROWS)])
    assert {x.finish_reason for x in samples} == {"stop"}
    return [text_of(x) for x in samples]


def allowed(sample):
    [words] = allowed_tokens({0: sample.matcher}, 1)
    return set(np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")).tolist())


@pytest.mark.parametrize("end_tokens", [(EOS,), ()])
def test_json_conforms(end_tokens):
    texts = replies(end_tokens, json_schema=SCHEMA)
    assert len(set(texts)) == ROWS
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    "schema",
    [
        linked(NODE, required=()),
        linked({"anyOf": [NODE, {"type": "null"}]}),
        linked({"type": "array", "items": NODE, "maxItems": 1}),
    ],
)
def test_a_recursive_schema_that_can_end_conforms(schema):
    for text in replies(json_schema=schema, logit_bias=dict.fromkeys(ids_of(" \n"), -99)):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("regex", [r"[0-9]{2,4}-(ab|é)+\.", r"a/b\\|\n ", "(?i)^yes$", "1+"])
def test_a_regex_matches_the_whole_reply(regex):
    assert all(re.fullmatch(regex, text) for text in replies(regex=regex))


def test_each_choice_and_nothing_else_is_drawn():
    texts = {
        text for seed in range(8) for text in replies(choices=CHOICES, seed=seed, temperature=9)
    }
    assert texts == set(CHOICES)


def test_the_mask_has_every_token_that_can_lead_to_a_match():
    choices, sample = ["ab12", "abab", "ab"], new_sample(P(regex="ab(12|ab)?"))
    for done in ("", "a", "ab", "ab1"):
        texts = {x: done + decode()([x]) for x in range(2, TOKENIZER_SIZE)}
        want = {x for x, text in texts.items() if any(c.startswith(text) for c in choices)}
        assert allowed(sample) == want | ({EOS} if done in choices else set())
        sample.append(ids_of("ab12")[len(done)] if done != "ab1" else ids_of("2")[0])
    assert sample.finish_reason == "stop"


def test_white_space_in_json_is_bounded():
    bias = dict.fromkeys(ids_of(" \t\r\n"), 50) | {ids_of("]")[0]: 25}
    for text in replies(json_schema={"type": "array"}, logit_bias=bias):
        assert json.loads(text) == []
        assert 2 < len(text) <= 35


def test_a_stop_token_ends_a_reply_only_where_it_conforms():
    [seven] = ids_of("7")
    texts = replies((EOS, seven), regex="[0-9]{3,}", logit_bias={seven: 99, EOS: 50})
    assert all(re.fullmatch("[0-68-9]{3,4}", text) for text in texts)


def test_special_and_padding_ids_are_never_text():
    sample = new_sample(P(regex="(?s).*x"), end_tokens=())
    assert allowed(sample) <= set(range(2, TOKENIZER_SIZE)) - {BOS, EOS}


def test_an_end_token_in_the_padding_works():
    texts = replies((TOKENIZER_SIZE,), regex="1+", logit_bias={TOKENIZER_SIZE: 99})
    assert texts == ["1"] * ROWS


def test_a_tokenizer_may_have_more_ids_than_the_model():
    grammars = GrammarCompiler(TOKENIZER, 110, [])
    samples = [new_sample(P(regex="[a-z]{9}"), end_tokens=(), grammars=grammars)]
    [sample] = generate(samples, lambda step: random_logits(step, 110))
    assert re.fullmatch("[a-k]{9}", text_of(sample))


def test_with_no_end_token_a_reply_runs_until_nothing_can_follow():
    samples = [new_sample(P(regex=x, max_tokens=5), end_tokens=()) for x in ("1+", "1{1,5}")]
    ends = [(text_of(x), x.finish_reason) for x in generate(samples)]
    assert ends == [("11111", "length"), ("11111", "stop")]


def test_min_tokens_lengthens_a_reply_only_as_far_as_its_grammar_allows():
    options = {"min_tokens": 4, "logit_bias": {EOS: 99}}
    assert replies(regex="1+", **options) == ["1111"] * ROWS
    assert replies(regex="1{1,2}", **options) == ["11"] * ROWS


def test_a_dead_end_fails_only_its_own_row():
    stuck, banned = new_sample(P(regex="aλ")), new_sample(P(regex="a"), end_tokens=ids_of("a"))
    stuck.append(*ids_of("a"))
    first, second, third = draw(random_logits(0), [stuck, banned, new_sample(P(regex="b"))])
    assert stuck.finish_reason is None
    assert isinstance(first, ValueError) and "cannot go on under regex" in str(first)
    assert isinstance(second, ValueError) and "no token is left" in str(second)
    assert [third.id] == ids_of("b")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "bird"}}, "bird"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#"}}, "unsatisfiable"),
        ({"json_schema": {"$ref": "#/missing"}}, "missing"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": linked(NODE)}, "never end"),
        ({"json_schema": linked({"type": "array", "items": NODE, "minItems": 1})}, "never end"),
        ({"json_schema": linked({"anyOf": [NODE, {"$ref": "#"}]})}, "never end"),
        ({"json_schema": BY_OTHER_POINTERS}, "never end"),
        (
            {"json_schema": {"$id": "urn:a", "$anchor": "x", **holding({"$ref": "urn:a#x"})}},
            "never",
        ),
        ({"json_schema": {"type": "object", "minProperties": 2}}, "repeating a key"),
        ({"json_schema": {"const": 2**60 + 1}}, "too long"),
        ({"json_schema": {"type": "string", "format": "regex"}}, "regex"),
        ({"json_schema": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "oneOf"),
        ({"json_schema": holding({}) | NO_OTHER_KEY}, "match no key"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "unsatisfiable"),
        ({"regex": ""}, "empty"),
        ({"choices": [""]}, "empty"),
    ],
    ids=str,
)
def test_a_constraint_that_cannot_work_is_refused(options, cause):
    with pytest.raises(ValueError, match=f"(?s){next(iter(options))} cannot be used.*{cause}"):
        GRAMMARS.compile(P(**options))


def test_a_tokenizer_that_llguidance_cannot_read_refuses_only_constraints():
    grammars = GrammarCompiler(definition(["a"], decoder={"type": "Fuse"}), VOCAB, [EOS])
    assert grammars.compile(P()) is None
    with pytest.raises(ValueError, match="this tokenizer"):
        grammars.compile(P(regex="a"))


def test_equal_constraints_are_compiled_once():
    assert GRAMMARS.compile(P(json_schema=SCHEMA)) is GRAMMARS.compile(P(json_schema=SCHEMA, n=2))
