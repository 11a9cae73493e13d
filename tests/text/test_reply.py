"""Reasoning and tool calls, parsed from a reply."""

import json
import random
import re

import pytest

from jaxpaged import SamplingParams
from jaxpaged.text.detokenizer import Detokenizer
from jaxpaged.text.messages import ChatOptions
from jaxpaged.text.tokenizer import Tokenizer, render
from tests.text.families import ARGUMENTS, CALLS, QUESTION, THOUGHTS, TOOLS, tokenizer_of
from tests.text.test_text import BYTES, SPECIAL, byte_ids, byte_level, definition

WEATHER = "weather", ARGUMENTS


def chat_of(family, messages=QUESTION, tools=TOOLS, continues=False):
    tokenizer = tokenizer_of(family) if isinstance(family, str) else family
    return render(tokenizer, messages, ChatOptions.of(tools, None, continues))


def parsed(chat, *pieces, **options):
    """The whole message, once it is known to be what the deltas join to."""
    parser, deltas = chat.parser(0, **options), []
    for piece in pieces:
        parser.push(piece)
        deltas.append(parser.take())
    parser.close()
    deltas.append(parser.take())
    message = parser.whole()
    for field in ("content", "reasoning"):
        assert "".join(x.get(field, "") for x in deltas) == message.get(field, "")
    numbered = [x | {"index": i} for i, x in enumerate(message.get("tool_calls", []))]
    assert [call for x in deltas for call in x.get("tool_calls", [])] == numbered
    return message


def calls_in(message):
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [(x["name"], json.loads(x["arguments"])) for x in functions]


def plain(content):
    return {"role": "assistant", "content": content}


@pytest.mark.parametrize("family", CALLS)
def test_calls_are_read_and_have_ids_of_their_own(family):
    between = "; " if family == "llama3" else "\n"
    reply = THOUGHTS.get(family, "") + CALLS[family] + between + CALLS[family] + "\n"
    message = parsed(chat_of(family), reply)
    assert (message["content"], calls_in(message)) == ("", [WEATHER] * 2)
    assert message.get("reasoning") == ("Hm." if family in THOUGHTS else None)
    ids = {call["id"] for call in message["tool_calls"]}
    assert len(ids) == 2
    assert all(re.fullmatch("[A-Za-z0-9]{9}", x) for x in ids)
    assert parsed(chat_of(family), reply) == message


XML = Tokenizer(byte_level(), SPECIAL, "{{ tools, messages }}<tool_call><function=f><parameter=a>")
BY_TOKENS = Tokenizer(definition(["[TOOL_CALLS]", "[THINK]"]), SPECIAL, "{{ tools, messages }}")


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("mistral", 'Sure.[TOOL_CALLS]weather[ARGS]{"city": "12", "days": 3}'),
        (
            BY_TOKENS,
            '[THINK]a[/THINK]Sure.[TOOL_CALLS]weather[CALL_ID]a1[ARGS]{"city":"12","days":3}',
        ),
        (
            "llama3",
            'Sure.<|python_tag|>{"name": "weather", "parameters": {"city": "12", "days": 3}}',
        ),
        (
            "llama3",
            'Sure.<|python_tag|>{\n  "type": "function",\n  "name": "weather",\n'
            '  "parameters": {\n    "city": "12",\n    "days": 3\n  }\n}',
        ),
        (
            XML,
            "Sure.\n\n<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n"
            "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_the_other_forms_of_a_call(family, reply):
    message = parsed(chat_of(family), *reply)
    assert message["content"] == "Sure."
    assert calls_in(message) == [("weather", {"city": "12", "days": 3})]


@pytest.mark.parametrize(
    "reply",
    [
        '[TOOL_CALLS][{"name": "weather", "arguments": {}, "id": "abcDEF123"}]',
        "[TOOL_CALLS]weather[CALL_ID]abcDEF123[ARGS]{}",
    ],
)
def test_a_call_keeps_the_id_that_mistral_wrote(reply):
    [call] = parsed(chat_of("mistral"), *reply)["tool_calls"]
    assert call["id"] == "abcDEF123"


@pytest.mark.parametrize(
    "reply",
    [
        "[weather(city='Bern')]",
        '<|python_tag|>weather.call(city="Bern")',
        '<function=weather>{"city": "Bern"}</function>',
    ],
)
def test_llama_s_other_ways_to_call_stay_in_the_content(reply):
    assert parsed(chat_of("llama3"), *reply) == plain(reply)


@pytest.mark.parametrize("family", CALLS)
def test_a_call_that_is_cut_off_malformed_or_not_asked_for_stays_in_the_content(family):
    chat, call = chat_of(family), CALLS[family]
    broken = [call.replace("true", x) for x in ("tru", "NaN", "[" * 2000 + "]" * 2000)]
    for reply in [*(call[:end] for end in range(len(call))), *broken]:
        assert parsed(chat, " " + reply) == plain(" " + reply)
    assert parsed(chat_of(family, tools=None), call) == plain(call)
    assert parsed(chat, call, params=SamplingParams(parse_tool_calls=False)) == plain(call)


@pytest.mark.parametrize(
    ("reply", "content", "has_call"),
    [
        ("<|channel>thought\nHm<|tool_call>call:f{}<tool_call|>", "", True),
        ("Hi<|channel>thought\nHm<channel|>", "Hi", False),
        ("Hi <|channel>thought\nHm<channel|>\nyou", "Hi you", False),
        ("Hi<|channel>thought\nHm<channel|> you<channel|>", "Hi you", False),
        ("<|channel><|channel>thought\nHm<channel|>Hi<|tool_call>call:f{}<tool_call|>", "Hi", True),
        ("Hi<|tool_call>call:f{}<tool_call|><|channel>thought\nHm", "Hi", True),
    ],
)
def test_gemma_s_reasoning_may_come_anywhere_and_end_in_a_call(reply, content, has_call):
    for pieces in ([reply], reply):
        message = parsed(chat_of("gemma4"), *pieces)
        assert (message["content"], message["reasoning"]) == (content, "Hm")
        assert calls_in(message) == [("f", {})] * has_call


TEXT, NULL = {"type": "string"}, {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"anyOf": [TEXT, NULL]}, {"3.10": "3.10", "3": "3", "true": "true", "None": None}),
        ({"type": ["string", "null"]}, {"null": None, "[1]": "[1]", '"a"': '"a"'}),
        ({"$ref": "#/$defs/version"}, {"3.10": "3.10", "3.9": "3.9", "null": "null"}),
        ({"allOf": [{"$ref": "#/properties/other"}]}, {"1": "1"}),
        ({"oneOf": [{"const": "auto"}, {"type": "integer"}]}, {"3": 3, "auto": "auto"}),
        ({"anyOf": [TEXT, {"type": "array"}]}, {'["a"]': ["a"], "1": "1"}),
        ({"anyOf": [TEXT, {"type": "number"}]}, {"3.5": 3.5, "3.10": "3.10", "007": "007"}),
        ({"enum": ["None", None]}, {"None": "None", "null": None}),
        ({"type": "number"}, {"3.10": 3.1, "many": "many"}),
        ({"type": "boolean"}, {"True": True}),
        ({"$ref": "#/nowhere"}, {"3": 3, "3.10": "3.10", "NaN": "NaN"}),
    ],
)
def test_an_xml_argument_has_the_type_that_its_schema_gives(schema, values):
    whole = {"properties": {"a": schema, "other": TEXT}}
    definitions = {"$defs": {"version": {"enum": ["3.9", "3.10"]}, "whole": whole}}
    behind = {"$ref": "#/$defs/whole", "properties": {"other": TEXT}}
    other_keys = {"additionalProperties": schema, "properties": {"other": TEXT}}
    for parameters in (whole, behind, other_keys):
        chat = chat_of(XML, tools=[{"name": "f", "parameters": parameters | definitions}])
        for text, value in values.items():
            call = f"<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>"
            [read] = parsed(chat, f"<tool_call>{call}</tool_call>")["tool_calls"]
            assert read["function"]["arguments"] == json.dumps({"a": value})


def test_what_only_looks_like_a_marker_or_a_call_is_text():
    answer = '{"name": "Ada", "parameters": {}}'
    assert parsed(chat_of("llama3"), answer) == plain(answer)
    assert parsed(chat_of("qwen"), "Write <think> first.\n") == plain("Write <think> first.\n")
    assert parsed(chat_of("qwen"), "<think>" + CALLS["qwen"])["reasoning"] == CALLS["qwen"]


@pytest.mark.parametrize("role", ["user", "tool"])
def test_only_the_template_can_open_the_reasoning(role):
    def chat(ending):
        source = "{# </think> #}{{ messages[-1].content }}" + ending
        messages = [{"role": role, "content": "<think>"}]
        return chat_of(Tokenizer(byte_level(), SPECIAL, source), messages, tools=None)

    assert parsed(chat(""), "a</think>b") == plain("a</think>b")
    assert parsed(chat("<think>\n\n"), "a</think>b") == plain("b") | {"reasoning": "a"}


def test_a_continued_reply_is_read_from_where_it_stands_and_reports_only_what_is_new():
    def continued(start, rest):
        return parsed(chat_of("qwen", [*QUESTION, plain(start)], continues=True), rest)

    assert continued("It is ", "warm") == plain("warm")
    assert continued("It is <", "b>") == plain("b>")
    assert continued("<think>So", " yes</think>Yes") == plain("Yes") | {"reasoning": " yes"}
    start, rest = CALLS["qwen"][:25], CALLS["qwen"][25:]
    assert calls_in(continued(start, rest)) == [WEATHER]
    assert continued(start, rest[:9]) == plain(rest[:9])


@pytest.mark.parametrize("family", CALLS)
def test_parsing_in_pieces_equals_parsing_whole(family):
    chat, rng, call = chat_of(family), random.Random(0), CALLS[family]
    words = [
        *chat.format.markers,
        *[call] * 4,
        call[:30],
        *' \n;a{}[]"\\<',
        THOUGHTS.get(family, ""),
    ]
    with_calls = 0
    for _ in range(150):
        reply = "".join(rng.choices(words, k=rng.randrange(1, 7)))
        whole, cut = parsed(chat, reply), rng.randrange(len(reply) + 1)
        assert parsed(chat, *reply) == parsed(chat, reply[:cut], reply[cut:]) == whole
        with_calls += "tool_calls" in whole
    assert with_calls > 10


@pytest.mark.parametrize("family", CALLS)
def test_the_next_turn_starts_with_the_prompt_and_the_reply(family):
    def chat(messages):
        options = ChatOptions.of(TOOLS, {"enable_thinking": True}, False)
        return render(tokenizer_of(family), messages, options)

    first, reply = chat(QUESTION), THOUGHTS.get(family, "") + CALLS[family]
    message = parsed(first, reply)
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "21"}
    assert chat([*QUESTION, message, result]).text.startswith(first.text + reply)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<x>", "a"),
        ("a<", ""),
        ("x>b", "a"),
        ("ab", ""),
        (">c", "ab"),
        ("a<x>z", "abc"),
        ("x>bz", "abc"),
    ],
)
def test_stop_strings_match_skipped_special_tokens(stop, expected):
    heard = []
    detokenizer = Detokenizer(BYTES.stream(), [stop], lambda text, _: heard.append(text))
    for byte in byte_ids(b"abc"):
        detokenizer.push(byte)
        detokenizer.push_special("<x>")
    detokenizer.close()
    assert detokenizer.take() == detokenizer.text == expected
    assert "a<x>b<x>c<x>".startswith("".join(heard))
    assert expected != "abc" or "".join(heard) == "a<x>b<x>c<x>"
