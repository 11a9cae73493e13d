"""All of a conversation reaches the model, or it is refused, and rendering it is bounded."""

import functools
import json
import tracemalloc
from unittest import mock

import pytest

from jaxpaged.text import template as template_module
from jaxpaged.text.messages import _ENCODER, ChatOptions
from jaxpaged.text.tokenizer import render
from tests.text.families import ARGUMENTS, TOOLS, prompt, template, with_template
from tests.text.test_reply import calls_in, parsed


def said(*turns):
    """Messages from "role:text"."""
    return [dict(zip(("role", "content"), x.split(":", 1), strict=True)) for x in turns]


def each(condition="true", body="{{ m.content }}"):
    return f"{{% for m in messages if {condition} %}}<{{{{ m.role }}}}>{body}{{% endfor %}}"


def calling(text, *names):
    calls = [{"id": "abc123XYZ", "function": {"name": x, "arguments": {}}} for x in names]
    return {"role": "assistant", "content": text, "tool_calls": calls}


KNOWN = each("m.role in ['system', 'user', 'assistant']")
FIRST_SYSTEM = each("m.role != 'system' or m is sameas messages[0]")
CALL_OR_TEXT = each(body="{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}")
ONE_TEXT_A_TURN = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('alternate') if (m.role == 'user') != loop.index is odd }}{% endfor %}"
)
SYSTEM_FIRST_OR_FAIL = "{{ raise_exception('first') if messages[1].role == 'system' }}"
PARTS = [{"role": "user", "content": [{"type": "text", "text": x} for x in "ab"]}]
LOOP = [*said("user:q"), calling("a", "f"), *said("tool:r")]
WRITTEN = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (KNOWN, said("developer:d", "user:q"), "<system>d<user>q"),
        (each(), said("developer:d", "user:q"), "<system>d<user>q"),
        (each("m.role in ['developer', 'user']"), said("developer:d"), "<developer>d"),
        ("{# 'developer' #}" + KNOWN, said("developer:user"), "<system>user"),
        (
            "{{ '^' if messages[0].role == 'developer' }}" + each(),
            said("developer:d", "user:q", "developer:e"),
            "^<developer>d<user>q<system>e",
        ),
        (FIRST_SYSTEM, said("system:s", "user:q", "developer:d"), "<system>s\n\nd<user>q"),
        (
            SYSTEM_FIRST_OR_FAIL + each(),
            said("system:s", "system:t", "user:q"),
            "<system>s\n\nt<user>q",
        ),
        (each("m.role != 'system'"), said("system:s", "user:q"), "<user>s\n\nq"),
        (KNOWN, LOOP, f"<user>q<assistant>a\n{WRITTEN}<user><tool_response>\nr\n</tool_response>"),
        (CALL_OR_TEXT, LOOP, "<user>q<assistant>a<assistant>f<tool>r"),
        (CALL_OR_TEXT, [calling("", "f", "g")], "<assistant>f<assistant>g"),
        (
            ONE_TEXT_A_TURN + CALL_OR_TEXT,
            [*LOOP, *said("assistant:b"), *LOOP],
            "<user>q<assistant>f<tool>r<assistant>a\n\nb<user>q<assistant>a<assistant>f<tool>r",
        ),
        (each(body="{% for x in m.content %}[{{ x.text }}]{% endfor %}"), PARTS, "<user>[a][b]"),
        (each(body="{% for x in m.content %}{{ x.text }}{% endfor %}"), PARTS, "<user>a\nb"),
        (each(body="{{ m.content[0].text }}"), [*PARTS, *said("user:c")], "<user>a\nb<user>c"),
        (each(body="{{ m.content | upper }}"), said("critic:c"), "<critic>C"),
        (
            each(body="{{ m.content.split('<think>')[0] }}"),
            said("assistant:a<think>b"),
            "<assistant>a",
        ),
        (each(body="{{ {'a': 'a!'}[m.content] + '' }}"), said("user:a"), "<user>a!"),
        (each(), [{"role": "assistant", "content": None, "refusal": "No"}], "<assistant>No"),
        (each(), [{"role": "assistant", "function_call": {"name": "f"}}], "<assistant>" + WRITTEN),
    ],
    ids=range(20),
)
def test_what_a_template_would_drop_is_said_another_way(source, messages, expected):
    assert prompt(source, messages).text == expected


@pytest.mark.parametrize(
    ("source", "messages", "cause"),
    [
        (KNOWN, said("user:user", "critic:user"), r"leaves out message 1 \(role 'critic'\)"),
        ("{{ messages[-1].content }}", said("user:a", "user:a"), "leaves out message 0"),
        ("{{ messages[0].content[:4] }}", said("user:a long text"), "leaves out message 0"),
        ("chatml", said("user:a"), "leaves out message 0"),
        (each("m.role == 'user'"), [calling("", "f")], "leaves out a tool call of message 0"),
        ("{{ raise_exception('no system') }}", said("developer:d", "user:q"), "no system"),
    ],
    ids=range(6),
)
def test_what_cannot_be_said_is_refused_by_name(source, messages, cause):
    with pytest.raises(ValueError, match=cause):
        prompt(source, messages)


NO_SYSTEM = "{{ raise_exception('no') if messages[0].role == 'system' }}"


@pytest.mark.parametrize(
    ("extra", "start"),
    [
        ("", "<system>You can"),
        ("{# tools #}", "<system>You can"),
        (NO_SYSTEM, "<user>You can"),
        *((f"{{# {x} #}}", "<system>") for x in ("<|tool_call>", "<parameter=", "[TOOL_CALLS]")),
        ("{# ipython #}", "<system>"),
    ],
)
def test_tools_that_a_template_ignores_are_described_in_a_form_that_is_parsed(extra, start):
    with pytest.warns(UserWarning, match="does not read tools, so they are described"):
        chat = prompt(extra + KNOWN, LOOP, TOOLS)
    assert chat.text.startswith(start)
    assert json.dumps(TOOLS[0]["function"]) in chat.text
    assert chat.text.endswith("<user><tool_response>\nr\n</tool_response>")
    example = chat.text.split("result:\n")[1].split("<user>")[0].split("\n\nq")[0]
    assert calls_in(parsed(chat, example)) == []
    reply = example.replace("function_name", "weather")
    assert calls_in(parsed(chat, reply)) == [("weather", {"argument_name": "value"})]
    arguments = ARGUMENTS | {"city": "Bern"}
    written = chat.format.calls.write("weather", arguments)
    assert calls_in(parsed(chat, written)) == [("weather", arguments)]


def test_gemma_gets_a_turn_to_answer_in_after_text_and_a_call():
    # As the published template does, it ends that turn after the result.
    ending = "{{- '<turn|>\\n' if loop.previtem.content }}{%- continue %}"
    source = template("gemma4").replace("{%- continue %}", ending)
    first = prompt(source, LOOP).text
    assert first.endswith("<tool_response|><turn|>\n<|turn>model\n")
    assert prompt(source, [*LOOP, *said("assistant:b", "user:c")]).text.startswith(first + "b<turn")
    assert prompt(source, LOOP, add_generation_prompt=False).text.endswith("<turn|>\n")
    assert prompt(source, [LOOP[0], calling("", "f"), LOOP[2]]).text.endswith("<tool_response|>")


LONG = "a" * 2**23
DOUBLED = functools.reduce(lambda inner, _: [inner, inner], range(60), 0)
ONE = said("user:q")


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        (said("user:" + LONG) * 400, {}, "with message 1, .* 16,777,216 characters"),
        ([{"role": "user", "content": [{"text": LONG}] * 400}], {}, "characters"),
        ([ONE[0] | {"reasoning": LONG}] * 400, {}, "characters"),
        ([ONE[0] | {"extra": {LONG: 0}}] * 400, {}, "characters"),
        (ONE, {"tools": [{"name": "f", "description": LONG}] * 400}, "with tool 1, .* characters"),
        (ONE, {"documents": [LONG] * 400}, "with chat_template_kwargs, .* characters"),
        ([ONE[0] | {"extra": DOUBLED}], {}, "1,048,576 JSON values"),
    ],
    ids=range(7),
)
def test_a_huge_conversation_is_refused_before_it_is_copied(messages, options, cause):
    def encode(value):
        assert value == {}, "It was copied."
        return "{}"

    with mock.patch.object(_ENCODER, "encode", encode), pytest.raises(ValueError, match=cause):
        prompt("{{ raise_exception('rendered') }}", messages, **options)


@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in range(999) %}{{ text }}{% endfor %}",
        "{% set all %}{% for _ in range(999) %}{{ text }}{% endfor %}{% endset %}",
        "{% set x = namespace(y=text) %}{% for _ in range(9) %}{% set x.y = x.y~x.y %}{% endfor %}",
        "{{ text * 999 }}",
        "{% for _ in range(999) %}{% for _ in range(999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(14) }}",
    ],
    ids=range(6),
)
def test_rendering_is_bounded(source, monkeypatch):
    monkeypatch.setattr(template_module, "MAX_STEPS", 5_000)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="goes over the limit"):
            prompt(source, ONE, text="a" * 2**20)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_the_text_can_be_measured_before_any_rendering():
    def refuse(text):
        raise OverflowError(text)

    messages = said("user: a ", "assistant:<think>b</think>", "tool:c")
    with pytest.raises(OverflowError, match=r"^ac$"):
        render(with_template("{% <think>"), messages, ChatOptions(), refuse)


def test_documents_are_shown_or_refused():
    reads = "{% for x in documents or [] %}{{ x.title }}{{ x.text }}{% endfor %}" + each()
    first, messages = {"title": "t", "text": "One."}, said("user:q")
    assert prompt(reads, messages, documents=[first]).text == "tOne.<user>q"
    assert prompt(each(), messages, documents=[]).text == "<user>q"
    with pytest.raises(ValueError, match="item 0 of documents"):
        prompt(each(), messages, documents=[first])
    with pytest.raises(ValueError, match="item 1 of documents"):
        prompt(reads, messages, documents=[first, {"title": "t", "body": "Two."}])


def test_an_empty_reply_is_continued_where_a_template_takes_no_empty_one():
    source = each(body="{{ m.content or raise_exception('empty') }}")
    chat = prompt(source, said("user:q", "assistant:"), continues=True)
    assert (chat.text, chat.opening) == ("<user>q<assistant>", "")


def test_a_function_result_is_a_tool_result():
    call = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
    body = "{{ m.content }}{{ m.tool_call_id }}"
    body += "{% for x in m.tool_calls or [] %}{{ x.function.name }}{{ x.id }}{% endfor %}"
    text = prompt(each(body=body), [call, *said("function:r")]).text
    assert text == "<assistant>fcall00001<tool>rcall00001"
