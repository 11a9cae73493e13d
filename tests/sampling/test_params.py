import dataclasses
import json
import math
import pickle

import pytest

from jaxpaged import SamplingParams as P


def chain(links):
    definitions = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(links)}
    return {"$defs": definitions | {f"d{links}": {}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": math.nan},
        {"temperature": -0.1},
        {"temperature": math.inf},
        {"top_p": 0},
        {"top_p": 1.5},
        {"min_p": -1},
        {"top_k": -1},
        {"max_tokens": 0},
        {"n": 0},
        {"seed": -1},
        {"stop": [""]},
        {"repetition_penalty": math.nan},
        {"repetition_penalty": 0},
        {"repetition_penalty": -1},
        {"repetition_penalty": math.inf},
        {"presence_penalty": math.nan},
        {"presence_penalty": 2.1},
        {"frequency_penalty": -2.1},
        {"logit_bias": {1: math.nan}},
        {"logit_bias": {1: math.inf}},
        {"logit_bias": {1: -(10**400)}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": dict.fromkeys(range(2**18 + 1), 0)},
        {"logprobs": -1},
        {"logprobs": 1025},
        {"prompt_logprobs": 1025},
        {"max_tokens": 0, "logprobs": 1},
        {"min_tokens": -1},
        {"min_tokens": 5, "max_tokens": 4},
        {"regex": "a", "choices": ["a"]},
        {"stop": "x", "json_schema": {}},
        {"regex": "a" * 8193},
        {"regex": "a\\"},
        {"regex": "\ud800"},
        {"choices": []},
        {"choices": ["a"] * 4097},
        {"choices": ["a" * 70_000] * 2},
        {"json_schema": "{"},
        {"json_schema": "[]"},
        {"json_schema": "[" * 100_000},
        {"json_schema": {"const": math.nan}},
        {"json_schema": {"enum": {1, 2}}},
        {"json_schema": {"title": "a" * 2**17}},
        {"json_schema": {"required": [str(i) for i in range(2049)]}},
        {"json_schema": {"anyOf": [{"pattern": "a?" * 3000}] * 2}},
        {"json_schema": {"x-guidance": {"lenient": True}}},
        {"json_schema": chain(2000)},  # This would overflow llguidance's stack.
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_value_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        P(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": True},
        {"temperature": None},
        {"logit_bias": [1]},
        {"logit_bias": {"1": 1}},
        {"logit_bias": {1: "1"}},
        {"choices": "yes"},
        {"choices": [1]},
        {"regex": b"a"},
        {"json_schema": int},
    ],
    ids=str,
)
def test_a_wrong_type_is_refused_by_name(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        P(**options)


def test_params_are_a_value_that_the_callers_dicts_cannot_change():
    bias, schema = {3: 1.5}, {"properties": {"z": {}, "a": {}}}
    params = P(logit_bias=bias, json_schema=schema)
    same = P(logit_bias={3: 1.5}, json_schema=json.dumps(schema, indent=2))
    bias[4], schema["properties"]["b"] = 1, {}
    assert len({params, same, pickle.loads(pickle.dumps(params)), dataclasses.replace(params)}) == 1
    assert params.logit_bias == {3: 1.5}
    assert list(json.loads(params.json_schema)["properties"]) == ["z", "a"]
    assert params.constrained
    assert not dataclasses.replace(params, json_schema=None).constrained
    with pytest.raises(ValueError, match="immutable"):
        params.logit_bias[3] = 0


def test_scoring_a_prompt_needs_no_reply():
    assert P(prompt_logprobs=0, max_tokens=0).max_tokens == 0
