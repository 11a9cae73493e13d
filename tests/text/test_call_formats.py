"""The calls of Qwen3.5, GLM, LFM2 and DeepSeek, from a reply and back into a template."""

import json

import pytest

from jaxpaged.text.call_formats import JSON_CALLS
from jaxpaged.text.tokenizer import Tokenizer
from tests.text.families import QUESTION, TOOLS
from tests.text.test_answer import CLOSED, Run, called, every_spelling
from tests.text.test_answer import TOOLS as F
from tests.text.test_reply import calls_in, chat_of, parsed, plain
from tests.text.test_text import SPECIAL, definition

BEGIN, END, OPEN, CLOSE, SEP = (
    f"<\uff5ctool▁{x}\uff5c>" for x in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
ARGUMENTS = {"city": "12", "days": 3}
_JSON = json.dumps(ARGUMENTS)
# What shows the format in a template and in a vocabulary, and how a block of calls is written.
FAMILIES = {
    "qwen3.5": (
        "<tool_call> <parameter=",
        [],
        "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
        ("", "\n", ""),
    ),
    "glm": (
        "<tool_call> <arg_key>",
        [],
        "<tool_call>weather<arg_key>city</arg_key><arg_value>12</arg_value>"
        "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>",
        ("", "\n", ""),
    ),
    "lfm2": (
        "",
        ["<|tool_call_start|>"],
        'weather(city="12", days=3)',
        ("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    ),
    "deepseek v3": (
        BEGIN + " ```json",
        [BEGIN],
        f"{OPEN}function{SEP}weather\n```json\n{_JSON}\n```{CLOSE}",
        (BEGIN, "\n", END),
    ),
    "deepseek v3.1": (BEGIN, [BEGIN], f"{OPEN}weather{SEP}{_JSON}{CLOSE}", (BEGIN, "", END)),
}
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"


def tokenizer_of(family, ending=""):
    signs, tokens, *_ = FAMILIES[family]
    tools = "" if "deepseek" in family else "{{ tools }}"
    source = f"{{# <think> {signs} #}}{tools}{TURNS}{ending}"
    return Tokenizer(definition(tokens), SPECIAL, source)


def block(family, count=1):
    *_, call, (start, between, end) = FAMILIES[family]
    return start + between.join([call] * count) + end


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_follow_reasoning_that_the_prompt_opened_however_the_reply_is_split(family):
    chat = chat_of(tokenizer_of(family, "<think>\n"))
    reply = "Hm.\n</think>\n\nSure.\n" + block(family, 2)
    message = parsed(chat, *reply)
    assert (message["reasoning"], message["content"]) == ("Hm.", "Sure.")
    assert calls_in(message) == [("weather", ARGUMENTS)] * 2
    assert all(parsed(chat, reply[:x], reply[x:]) == message for x in range(len(reply)))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cut_off_or_malformed_stays_in_the_content(family):
    chat, call = chat_of(tokenizer_of(family)), block(family)
    broken = call.replace("3", "3 3").replace("</arg_value>", "").replace("</parameter>", "")
    for reply in [*(call[:end] for end in range(len(call))), broken]:
        assert parsed(chat, reply) == plain(reply)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_template_with_no_place_for_calls_gets_them_as_the_model_wrote_them(family):
    tokenizer, reply = tokenizer_of(family), block(family, 2)
    first = chat_of(tokenizer)
    turn = [parsed(first, reply), {"role": "tool", "content": "21"}]
    assert chat_of(tokenizer, QUESTION + turn).text == f"{first.text}{reply}<tool>21<assistant>"
    arguments = {"city": " Zü \"}]\\'\n(a=true", "days": [1.5, {"a": True, "b": None}]}
    written = first.format.calls.write("weather", arguments)
    assert calls_in(parsed(first, *written)) == [("weather", arguments)]


@every_spelling
@pytest.mark.parametrize(
    ("sign", "call"),
    [
        ("<arg_key>", "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"),
        ("<|tool_call_start|>", "<|tool_call_start|>[f(a=1)]<|tool_call_end|>"),
    ],
)
@pytest.mark.parametrize("constraint", [{}, CLOSED])
def test_a_model_may_call_after_reasoning(sign, call, spelling, constraint):
    run = Run(f"<think> {sign}", spelling, "<think>", tools=F, max_tokens=200, **constraint)
    assert called(run.say("a</think>" + call))


def test_glm_may_call_with_no_arguments_and_without_closing_its_reasoning():
    message = parsed(chat_of(tokenizer_of("glm", "<think>")), "Hm.<tool_call>now</tool_call>")
    assert (message["reasoning"], calls_in(message)) == ("Hm.", [("now", {})])


def lfm2(text):
    reply = f"<|tool_call_start|>{text}<|tool_call_end|>"
    return reply, parsed(chat_of(tokenizer_of("lfm2")), reply)


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("[get-time(from='a', x-y=-1e-3)]", [("get-time", {"from": "a", "x-y": -0.001})]),
        ("a.b(c=(1, None)), d()", [("a.b", {"c": [1, None]}), ("d", {})]),
        (
            'f(a={"b": true, "c": null}, d="true")',
            [("f", {"a": {"b": True, "c": None}, "d": "true"})],
        ),
        (
            "[f(a='one\ntwo', b='\\d\\n', c=r'\\n')]",
            [("f", {"a": "one\ntwo", "b": "\\d\n", "c": "\\n"})],
        ),
        ('[f(a="""g(b="c")\n""", d="")]', [("f", {"a": 'g(b="c")\n', "d": ""})]),
        ('[{"name": "f", "arguments": {"a": 1}}]', [("f", {"a": 1})]),
    ],
)
def test_lfm2_s_calls_are_python_with_the_liberties_that_its_templates_take(text, calls):
    assert calls_in(lfm2(text)[1]) == calls


@pytest.mark.parametrize(
    "text",
    [
        *("[]", "[f]", "[f(1)]", "[f(a=b)]", "[f(a=g())]", "[f(**{})]", "[f()()]", "[f(a='it's')]"),
        *("[f(a={1})]", "[f(a=b'')]", "[f(a=1e999)]", "[f(a={[]: 1})]", "[f(a='\0')]"),
        *(f"[f(a={x * 20_000}1)]" for x in "[~"),
    ],
    ids=range(15),
)
def test_python_that_is_no_call_of_json_values_stays_in_the_content(text):
    reply, message = lfm2(text)
    assert message == plain(reply)


def test_a_model_with_deepseek_s_template_but_not_its_tokens_keeps_its_own_calls():
    distilled = Tokenizer(definition(["<tool_call>"]), SPECIAL, f"{{# {BEGIN} #}}{TURNS}")
    with pytest.warns(UserWarning, match="does not read tools"):
        assert chat_of(distilled).format.calls.read is JSON_CALLS.read
    assert json.dumps(TOOLS[0]["function"]) in chat_of(tokenizer_of("deepseek v3")).text
