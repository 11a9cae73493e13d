"""gpt-oss's format: its replies, its history, and stops and constraints. The model is a script."""

import datetime
import json
import random

import pytest

from jaxpaged.io.hf.files import Files
from jaxpaged.io.hf.text import read_text_assets
from jaxpaged.server.forced_calls import calls_schema, read_calls
from jaxpaged.text import harmony
from jaxpaged.text.messages import ChatOptions
from jaxpaged.text.tokenizer import read_rendered
from tests.sampling.helpers import generate
from tests.text import test_answer
from tests.text.families import ARGUMENTS, TOOLS, prompt, with_template
from tests.text.test_answer import CLOSED, Run, called, every_spelling, parts
from tests.text.test_reply import WEATHER, calls_in, parsed, plain
from tests.text.test_text import definition

# As the published one does, it shows one call a message, names a result after the last call,
# refuses a call with both text and reasoning, and drops reasoning once there is an answer.
TEMPLATE = """
{%- macro turn(header, text, end='<|end|>') %}<|start|>{{ header }}<|message|>{{ text + end }}
{%- endmacro %}
{{- turn('system', strftime_now('%Y') + ' ' + reasoning_effort | default('medium')) }}
{%- for x in tools or [] %}{{ turn('developer', x.function.description + x.function.name) }}
{%- endfor %}
{%- set last = namespace() %}
{%- for m in messages %}
    {%- if m.tool_calls %}
        {{- raise_exception('both') if m.content and m.thinking }}
        {%- set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') %}
        {%- if (m.content or m.thinking) and not later | rejectattr('tool_calls') | list %}
            {{- turn('assistant<|channel|>analysis', m.content or m.thinking) }}
        {%- endif %}
        {%- set call = m.tool_calls[0].function %}
        {%- set last.name = 'functions.' + call.name %}
        {%- set header = 'assistant to=' + last.name + '<|channel|>commentary json' %}
        {{- turn(header, call.arguments | tojson, '<|call|>') }}
    {%- elif m.role == 'tool' %}
        {{- turn(last.name + ' to=assistant<|channel|>commentary', m.content) }}
    {%- else %}
        {{- turn(m.role + '<|channel|>final' * (m.role == 'assistant'), m.content) }}
    {%- endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}"""
QUESTION = [{"role": "user", "content": "Why?"}]
NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
THOUGHT, PREAMBLE = f"{ANALYSIS}Hm.{NEXT}", f"<|channel|>commentary<|message|>Wait.{NEXT}"
HEADERS = [
    " to=functions.{}<|channel|>commentary json<|message|>",
    "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.{}<|constrain|>json<|message|>",
    "<|channel|>analysis to=functions.{}<|message|>",
]
CALLS = [x.format("weather") + json.dumps(ARGUMENTS, ensure_ascii=False) for x in HEADERS]


def chat_of(*later, tools=TOOLS, **options):
    return prompt(TEMPLATE, [*QUESTION, *later], tools, **options)


def ended(chat, reply):
    """The message of a reply that the model ends with its end token, which a parser never sees."""
    parser = chat.parser(0)
    parser.push(reply)
    parser.close(at_end_token=True)
    return parser.whole()


def result_of(call, text):
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


@pytest.mark.parametrize(
    ("reply", "reasoning", "content", "calls"),
    [
        (f"{THOUGHT}{FINAL} Yes, to=x\n", "Hm.", " Yes, to=x\n", []),
        (f"{FINAL}Yes<|return|>", None, "Yes", []),
        ("<|channel|>final <|constrain|>json<|message|>{}", None, "{}", []),
        (f"{THOUGHT}{PREAMBLE}{THOUGHT}{FINAL}Yes", "Hm.\n\nHm.", "Wait.\n\nYes", []),
        (f"{ANALYSIS}Hm.{FINAL}Yes", "Hm.", "Yes", []),
        (" today, no header", None, " today, no header", []),
        ("<|channel|>final Yes", None, "<|channel|>final Yes", []),
        (HEADERS[1].format("f") + "<|call|>", None, "", [("f", {})]),
        (HEADERS[1].format("f") + '{"a": "<|end|>"}', None, "", [("f", {"a": "<|end|>"})]),
        (f"{CALLS[1]}<|call|><|start|>assistant{CALLS[0]}", None, "", [WEATHER] * 2),
        *((THOUGHT + PREAMBLE + x, "Hm.", "Wait.", [WEATHER]) for x in CALLS),
    ],
    ids=range(14),
)
def test_each_message_goes_where_its_header_says(reply, reasoning, content, calls):
    chat = chat_of()
    message = parsed(chat, *reply)
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)
    assert calls_in(message) == calls
    assert all(parsed(chat, reply[:x], reply[x:]) == message for x in range(len(reply)))


def test_a_reply_that_is_cut_off_loses_only_headers():
    chat, start = chat_of(), THOUGHT + FINAL
    for end in range(start.index("<|start|>"), len(start) + 1):
        assert parsed(chat, start[:end]) == plain("") | {"reasoning": "Hm."}
    for call in CALLS:
        for end in range(call.index("to=") + 3, len(call)):
            assert parsed(chat, call[:end]) == plain(call[:end])
        broken = call.replace("true", "tru")
        assert ended(chat, broken) == plain(broken)
        assert ended(chat_of(tools=None), call) == plain(call)


def test_parsing_in_pieces_equals_parsing_whole():
    chat, rng = chat_of(), random.Random(0)
    words = [*harmony.TOKENS, *CALLS, THOUGHT, PREAMBLE, FINAL, NEXT, CALLS[1][:80], *' \nt<{}"']
    for _ in range(300):
        reply = "".join(rng.choices(words, k=rng.randrange(1, 7)))
        whole, cut = parsed(chat, reply), rng.randrange(len(reply) + 1)
        assert parsed(chat, *reply) == parsed(chat, reply[:cut], reply[cut:]) == whole


@pytest.mark.parametrize("start", ["", THOUGHT, PREAMBLE, THOUGHT + PREAMBLE])
def test_the_next_turn_starts_with_the_prompt_and_the_reply(start):
    first = chat_of()
    message = parsed(first, start + CALLS[0])
    turn = [message, result_of(message["tool_calls"][0], "21")]
    second = chat_of(*turn).text
    assert second.startswith(f"{first.text}{start}{CALLS[0]}<|call|><|start|>functions.weather to")
    assert chat_of(*turn, *turn).text.startswith(second + start + CALLS[0])
    answered = chat_of(*turn, plain("Warm"), *QUESTION).text
    assert answered.startswith(second.replace(THOUGHT, "") + f"{FINAL}Warm<|end|>")


def test_each_of_several_calls_is_followed_by_its_own_result():
    calls = [{"id": x, "function": {"name": x, "arguments": "{}"}} for x in "fg"]
    message = plain("") | {"reasoning": "Hm.", "tool_calls": calls}
    text = chat_of(message, result_of(calls[1], "G"), result_of(calls[0], "F")).text
    assert text == chat_of().text + THOUGHT + "".join(
        f"{HEADERS[0].format(x)}{{}}<|call|><|start|>functions.{x} to=assistant"
        f"<|channel|>commentary<|message|>{x.upper()}{NEXT}"
        for x in "gf"
    )


@pytest.mark.parametrize(
    ("name", "body", "arguments"),
    [("python", 'f("{")\ng()', {"code": 'f("{")\ng()'}), ("browser.find", '{"a": 1}', {"a": 1})],
)
def test_a_built_in_tool_is_called_and_answers_under_its_own_name(name, body, arguments):
    options = {"tools": None, "builtin_tools": ["browser", "python"]}
    first, reply = chat_of(**options), f"<|channel|>analysis to={name} code<|message|>{body}"
    message = ended(first, reply)
    assert calls_in(message) == [(name, arguments)]
    assert parsed(first, reply[:-1]) == plain(reply[:-1])
    text = chat_of(message, result_of(message["tool_calls"][0], "2"), **options).text
    assert text == f"{first.text}{reply}<|call|><|start|>{name} to=assistant{ANALYSIS}2{NEXT}"


def test_the_template_gets_a_level_of_effort_and_tools_that_it_can_show():
    for given, shown in {"none": "low", "high": "high", "max": "high"}.items():
        assert f"{datetime.date.today().year} {shown}<" in chat_of(reasoning_effort=given).text
    assert "developer<|message|>f<|end|>" in chat_of(tools=[{"name": "f"}]).text


def test_a_continued_reply_reports_only_what_is_new():
    for start in ("", "It is <"):
        chat = chat_of(plain(start), continues=True)
        assert chat.text.endswith(FINAL + start) and not chat.may_reason
        assert parsed(chat, "to=b") == plain("to=b")


@pytest.mark.parametrize(
    ("begun", "ending"), [("", FINAL), (ANALYSIS + "So", NEXT + FINAL), (THOUGHT + FINAL, "")]
)
def test_a_rendered_text_shows_what_must_come_before_the_answer(begun, ending):
    tokenizer = with_template(TEMPLATE)
    chat = read_rendered(tokenizer, chat_of().text + begun, ChatOptions())
    assert (chat.is_reasoning, chat.reasoning_ending) == (bool(ending), ending)
    assert not read_rendered(tokenizer, "No chat", ChatOptions()).is_reasoning


def run(spelling, **options):
    return Run("<|channel|> <|message|>", spelling, "<|start|>assistant", **options)


@every_spelling
@pytest.mark.parametrize("stop", [{"stop": ["al", ".", "<"]}, {"stop_at": ["l", "."]}])
def test_stops_pass_over_headers_and_reasoning(spelling, stop):
    reply = run(spelling, max_tokens=200, **stop).say(f"{THOUGHT}{FINAL}Seven. More")
    assert parts(reply) == ("Hm.", "Seven", "stop")


@every_spelling
@pytest.mark.parametrize("skip_special_tokens", [False, True])
def test_a_constraint_holds_the_final_message_and_forces_its_header(spelling, skip_special_tokens):
    def said(text):
        options = {"max_tokens": 200, "skip_special_tokens": skip_special_tokens}
        return parts(run(spelling, regex=" ?[0-9]+", **options).say(text))

    # No end token, "!" or early digit is allowed where it stands.
    assert said(f"1{ANALYSIS}So.<eos><|end|>2<eos><|start|>assistant{FINAL}! 42") == (
        ("So.", " 42", "stop")
    )
    assert said("<|channel|>final <|constrain|>json<|message|>42") == (None, "42", "stop")
    begun = Run("<|channel|> <|message|>", spelling, "<|start|>assistant" + FINAL, regex="[0-9]")
    assert parts(begun.say("!7")) == (None, "7", "stop")


@every_spelling
@pytest.mark.parametrize("header", HEADERS, ids=range(4))
def test_a_constrained_reply_either_calls_or_conforms(header, spelling):
    def said(text, **options):
        return run(spelling, tools=test_answer.TOOLS, max_tokens=200, **options).say(text)

    call = header.format("f") + '{"a": 1}'
    assert called(said(call, **CLOSED)) and called(said(THOUGHT + call, **CLOSED))
    assert called(said(THOUGHT + call))
    assert said(call[:-1], **CLOSED).finish_reason is None  # It cannot end.
    assert "tool_calls" not in said(call, parse_tool_calls=False, **CLOSED).message


@every_spelling
def test_a_model_that_knows_no_headers_is_led_to_a_forced_call(spelling):
    schema = calls_schema([{"type": "function", "function": {"name": "f"}}], parallel=False)
    forced = run(spelling, json_schema=schema, parse_tool_calls=False, n=8, max_tokens=500)
    for index, sample in enumerate(forced.samples):
        append = sample.append
        sample.append = lambda x, index=index, append=append: (append(x), forced.record(index, x))
    generate(forced.samples)
    for reply in forced.collector.whole().outputs:
        assert calls_in(read_calls(reply.message["content"])) == [("f", {})]


def test_a_call_ends_a_reply_though_the_config_names_only_the_answers_end(tmp_path):
    (tmp_path / "tokenizer.json").write_text(definition(harmony.TOKENS))
    call, answer = (2 + harmony.TOKENS.index(x) for x in ("<|call|>", "<|return|>"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": answer}))
    assert read_text_assets(Files(tmp_path)).end_tokens == {call, answer}
