"""What a request's fields ask of the library."""

import dataclasses
import itertools
import json
from types import SimpleNamespace

import pytest

import jaxpaged as jp
from jaxpaged.server.preprocessing import prepare_chat, prepare_completion
from jaxpaged.server.responses import ResponseBuilder
from tests.server import checkpoint
from tests.server.test_protocol import keywords

F, G = ({"type": "function", "function": {"name": name}} for name in "fg")
JSON = {"response_format": {"type": "json_object"}}


def chat(**fields):
    llm = SimpleNamespace(settings={"max_len": 9}, default_params=jp.SamplingParams)
    return prepare_chat(llm, {"messages": [{"role": "user", "content": "Hi"}]} | fields, 1)


def test_each_part_of_a_salt_divides_the_cache():
    def salt(client, **fields):
        return chat(**fields).cache_salt(client)

    names = ("client", "cache_salt", "user", "safety_identifier", "prompt_cache_key")
    each = list(itertools.product(["", "a", "aa"], repeat=len(names)))
    assert len({salt(**dict(zip(names, x, strict=True))) for x in each}) == len(each)
    assert salt("a", user="b") == salt("a", user="b", seed=1)
    assert keywords(dict.fromkeys(names[1:], "a")) == ({}, {})


@pytest.mark.parametrize(
    ("effort", "own", "thinks"),
    [("none", {}, False), ("low", {"a": 1}, True), ("high", {"enable_thinking": False}, False)],
)
def test_the_reasoning_effort_reaches_the_template(effort, own, thinks):
    got = chat(reasoning_effort=effort, chat_template_kwargs=own).chat_keywords
    want = own | {"reasoning_effort": effort, "enable_thinking": thinks}
    assert got["chat_template_kwargs"] == want


def test_fields_that_leave_the_reply_as_it_is_are_accepted():
    passed = {"verbosity": "low", "prompt_cache_options": {"ttl": "30m"}, "cache_prompt": True}
    got, plain = chat(**passed, add_special_tokens=False, include_reasoning=True), chat()
    assert dataclasses.replace(got, body=plain.body) == plain
    assert got.cache_salt("") == plain.cache_salt("")
    for name, value in {"reasoning_effort": "lots", "add_special_tokens": True}.items():
        with pytest.raises(ValueError, match=name):
            chat(**{name: value})


def test_the_tools_that_a_choice_shows_and_allows():
    def subset(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [G]}}

    for choice, shown, allowed in [
        ("none", None, ""),
        ("auto", [F, G], ""),
        ("required", [F, G], "fg"),
        (G, [F, G], "g"),
        (subset("auto"), [G], ""),
        (subset("required"), [G], "g"),
    ]:
        got = chat(tools=[F, G], tool_choice=choice, **JSON)
        assert got.chat_keywords["tools"] == shown
        assert "".join(x for x in "fg" if f'"const":"{x}"' in got.params.json_schema) == allowed
        assert got.params.parse_tool_calls == (not allowed)
    assert chat(tools=[F, G], tool_choice=subset("auto")).params.json_schema is None
    assert chat(tools=[F], tool_choice="required", stop="}").params.stop == ()
    with pytest.raises(ValueError, match="must be one of f, not 'g'"):
        chat(tools=[F], tool_choice=subset("auto"))


def test_tools_beside_a_constraint_change_neither_it_nor_the_messages():
    got = chat(tools=[F], guided_regex="a")
    assert (got.params.regex, got.prompts) == ("a", chat().prompts)
    assert chat(tools=[F], **JSON).prompts == chat().prompts
    batch_line = keywords({"tools": [F]} | JSON)
    assert batch_line == ({"json_schema": {"type": "object"}}, {"tools": [F]})


def test_the_reasoning_before_a_forced_call_is_passed_on():
    message = {"reasoning": "Hm.", "content": '{"name": "f", "arguments": {}}'}
    result = jp.RequestOutput([2], 0, [jp.CompletionOutput("", [3], [0], "stop", message=message)])
    builder = ResponseBuilder(chat(tools=[F], tool_choice=F), "m", None)
    got = json.loads(builder.whole([result]))["choices"][0]["message"]
    assert (got["reasoning"], got["content"]) == ("Hm.", None)
    assert [x["function"] for x in got["tool_calls"]] == [{"name": "f", "arguments": "{}"}]


def test_a_streamed_forced_call_is_held_back_until_it_is_whole():
    def delta(content, reason):
        output = jp.CompletionOutput("", [3], [0], reason, message={"content": content})
        event = builder.events([(0, jp.RequestOutput([2], 0, [output]))])
        return json.loads(event.removeprefix("data:"))["choices"][0]["delta"]

    builder = ResponseBuilder(chat(tools=[F], tool_choice=F, stream=True), "m", None)
    assert delta('{"name": ', None) == {"role": "assistant", "content": ""}
    [call] = delta('"f", "arguments": {}}', "stop")["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": "{}"}


def test_a_prompt_is_not_scored_under_a_method_that_acts_after_it(tmp_path):
    llm = jp.LLM(checkpoint.write(tmp_path), max_len=64, num_pages=16, sparse=jp.Quest(2, 1))
    for fields in ({"echo": True, "logprobs": 0}, {"prompt_logprobs": 0}):
        request = prepare_completion(llm, {"prompt": "a"} | fields, 1)
        with pytest.raises(ValueError, match="would be the baseline's"):
            llm.submit(request.prompts[0], request.params)


def test_a_schema_beside_json_object_is_applied():
    form = {"type": "json_object", "schema": {"type": "integer"}}
    assert chat(response_format=form).params.json_schema == '{"type":"integer"}'
