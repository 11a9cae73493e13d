"""What a request's fields ask of the library. It needs no model."""

import itertools
import json
from types import SimpleNamespace

import pytest

import jaxpaged as jp
from jaxpaged.server.answers import Answer
from jaxpaged.server.orders import OrderReader
from jaxpaged.server.protocol import keywords

F, G = ({"type": "function", "function": {"name": name}} for name in "fg")
JSON = {"response_format": {"type": "json_object"}}


def order(client="", **fields):
    llm = SimpleNamespace(settings={"max_len": 9, "acts_after_prompt": False})
    llm.default_params = jp.SamplingParams
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | fields)
    return OrderReader(llm, "m", 1).chat(body, client)


def test_each_part_of_a_salt_divides_the_cache():
    names = ("client", "cache_salt", "user", "safety_identifier", "prompt_cache_key")
    each = list(itertools.product(["", "a", "aa"], repeat=len(names)))
    assert len({order(**dict(zip(names, x, strict=True))).cache_salt for x in each}) == len(each)
    assert order("a", user="b").cache_salt == order("a", user="b", seed=1).cache_salt
    assert keywords(dict.fromkeys(names[1:], "a")) == ({}, {})


@pytest.mark.parametrize(
    ("effort", "own", "thinks"),
    [("none", {}, False), ("low", {"a": 1}, True), ("high", {"enable_thinking": False}, False)],
)
def test_the_reasoning_effort_reaches_the_template(effort, own, thinks):
    got = order(reasoning_effort=effort, chat_template_kwargs=own).chat_keywords
    want = own | {"reasoning_effort": effort, "enable_thinking": thinks}
    assert got["chat_template_kwargs"] == want


def test_fields_that_leave_the_reply_as_it_is_are_accepted():
    passed = {"verbosity": "low", "prompt_cache_options": {"ttl": "30m"}, "cache_prompt": True}
    assert order(**passed, add_special_tokens=False, include_reasoning=True) == order()
    for name, value in {"reasoning_effort": "lots", "add_special_tokens": True}.items():
        with pytest.raises(ValueError, match=name):
            order(**{name: value})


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
        got = order(tools=[F, G], tool_choice=choice, **JSON)
        assert got.chat_keywords["tools"] == shown
        assert "".join(x for x in "fg" if f'"const":"{x}"' in got.params.json_schema) == allowed
        assert got.params.parse_tool_calls == (not allowed)
    assert order(tools=[F, G], tool_choice=subset("auto")).params.json_schema is None
    assert order(tools=[F], tool_choice="required", stop="}").params.stop == ()
    with pytest.raises(ValueError, match="must be one of f, not 'g'"):
        order(tools=[F], tool_choice=subset("auto"))


def test_tools_beside_a_constraint_change_neither_it_nor_the_messages():
    got = order(tools=[F], guided_regex="a")
    assert (got.params.regex, got.prompts) == ("a", order().prompts)
    assert order(tools=[F], **JSON).prompts == order().prompts
    batch_line = keywords({"tools": [F]} | JSON)
    assert batch_line == ({"json_schema": {"type": "object"}}, {"tools": [F]})


def test_the_reasoning_before_a_forced_call_is_passed_on():
    message = {"reasoning": "Hm.", "content": '{"name": "f", "arguments": {}}'}
    result = jp.RequestOutput([2], 0, [jp.CompletionOutput("", [3], [0], "stop", message=message)])
    answer = Answer(order(tools=[F], tool_choice=F), "m", None)
    got = json.loads(answer.whole([result]))["choices"][0]["message"]
    assert (got["reasoning"], got["content"]) == ("Hm.", None)
    assert [x["function"] for x in got["tool_calls"]] == [{"name": "f", "arguments": "{}"}]


def test_a_schema_beside_json_object_is_applied():
    form = {"type": "json_object", "schema": {"type": "integer"}}
    assert order(response_format=form).params.json_schema == '{"type":"integer"}'
