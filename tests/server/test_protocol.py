import pytest

import jaxpaged as jp
from jaxpaged.server.protocol import CompletionRequest, GenerationRequest

SCHEMA, TOOLS = {"type": "integer"}, [{"type": "function", "function": {"name": "f"}}]
SAME = {"n": 2, "stop": ["a"], "temperature": 0, "min_p": 0.1, "skip_special_tokens": False}


def keywords(fields):
    body = GenerationRequest.parse(fields)
    return body.sampling_keywords(), body.chat_keywords()


@pytest.mark.parametrize(
    ("request_", "sampling", "chat"),
    [
        (SAME, SAME, {}),
        ({"model": "m", "stop": None, "echo": False, "parallel_tool_calls": False}, {}, {}),
        ({"max_completion_tokens": 5, "max_tokens": 5}, {"max_tokens": 5}, {}),
        ({"seed": -1, "top_k": -1, "stop": ""}, {"seed": 2**64 - 1, "top_k": 0, "stop": ()}, {}),
        ({"top_p": 0}, {"top_p": 1, "top_k": 1}, {}),
        ({"logit_bias": {"13": -5}}, {"logit_bias": {13: -5}}, {}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}, {}),
        ({"logprobs": 0}, {"logprobs": 0}, {}),
        ({"logprobs": False}, {"logprobs": None}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}, {}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {"json_schema": SCHEMA},
            {},
        ),
        ({"guided_choice": ["a"]}, {"choices": ["a"]}, {}),
        ({"structured_outputs": {"regex": "a", "json": None}}, {"regex": "a"}, {}),
        ({"tools": TOOLS, "tool_choice": "auto"}, {}, {"tools": TOOLS}),
        ({"tools": TOOLS, "tool_choice": "none"}, {}, {"tools": None}),
        (
            {"continue_final_message": True, "add_generation_prompt": False},
            {},
            {"continue_final_message": True},
        ),
    ],
)
def test_fields_become_keywords(request_, sampling, chat):
    assert keywords(request_) == (sampling, chat)
    jp.SamplingParams(**sampling)


@pytest.mark.parametrize(
    "request_",
    [
        {"temprature": 0},
        {"best_of": 3},
        {"add_generation_prompt": False},
        {"parallel_tool_calls": False, "tools": TOOLS},
        {"tool_choice": "required"},
        {"max_tokens": 1, "max_completion_tokens": 2},
        {"top_logprobs": 2},
        {"ignore_eos": "no"},
        {"n": True},
        {"temperature": "3"},
        {"max_tokens": 3.0},
        {"seed": 2**64},
        {"logprobs": "1"},
        {"response_format": "json"},
        {"tool_choice": {"type": "allowed_tools"}, "tools": TOOLS},
        {"logit_bias": {"the": 1}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_object"}, "guided_regex": "a"},
        {"structured_outputs": {"grammar": "root ::= 'a'"}},
    ],
)
def test_a_field_that_cannot_be_applied_is_named(request_):
    with pytest.raises((TypeError, ValueError), match=next(iter(request_))):
        keywords(request_)


@pytest.mark.parametrize("name", ["prompt", "n", "stream_options", "unknown"])
def test_a_huge_wrong_value_is_not_echoed(name):
    with pytest.raises(ValueError, match=f"^{name}") as refusal:
        CompletionRequest.parse({"prompt": "a", name: [["a" * 1000]] * 100_000})
    assert len(str(refusal.value)) < 200
