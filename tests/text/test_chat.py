"""Conversations reach a template as transformers gives them, in whatever form they come."""

import functools
import json
import pickle
from unittest import mock

import pytest

from jaxpaged.io.hf.files import Files
from jaxpaged.io.hf.generation import sampling_defaults
from jaxpaged.io.hf.text import read_tokenizer
from jaxpaged.text.tokenizer import Tokenizer, contents_of, count_past
from tests.text.families import GOLDEN, QUESTION, TOOLS, tokenizer_of
from tests.text.test_text import (
    BOS,
    BYTES,
    HELLO,
    SPECIAL,
    byte_ids,
    byte_level,
    definition,
    saying,
    write,
)

FAMILIES = list(GOLDEN["texts"])


def text(family, messages, **options):
    tokenizer = tokenizer_of(family)
    return tokenizer.decode(tokenizer.encode_chat(messages, **options), skip_special_tokens=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_templates_render_as_in_transformers(family):
    assert {x: text(family, **case) for x, case in GOLDEN["cases"].items()} == GOLDEN["texts"][
        family
    ]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["reasoning", "reasoning_content", "thinking"])
def test_messages_as_clients_send_them_render_as_their_plain_form(family, name):
    question, call, result = GOLDEN["cases"]["result"]["messages"]
    [entry] = call["tool_calls"]
    function = entry["function"] | {"arguments": json.dumps(entry["function"]["arguments"])}
    empty = {"tool_calls": [], "reasoning": "", "name": None}
    sent = [
        question | empty | {"content": [{"type": "text", "text": question["content"]}]},
        {
            "role": "assistant",
            "content": None,
            name: call["reasoning_content"],
            "tool_calls": [entry | {"index": 0, "function": function}],
        },
        result | {"content": [{"type": "text", "text": result["content"]}]},
    ]
    tools = [x | {"function": x["function"] | {"strict": None}} for x in TOOLS]
    assert text(family, sent, tools=tools) == GOLDEN["texts"][family]["result"]
    assert text(family, QUESTION, tools=[]) == GOLDEN["texts"][family]["plain"]


@pytest.mark.parametrize("family", FAMILIES)
def test_parts_have_a_new_line_between_them(family):
    parts = [{"type": "text", "text": x} for x in ("Add 12", "34 is wrong")]
    assert "Add 12\n34 is wrong" in text(family, [{"role": "user", "content": parts}])


def calling(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [*HELLO, {"role": "assistant", "tool_calls": [call]}]


DEEP = functools.reduce(lambda inner, _: [inner], range(64), 0)


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        (calling('{"a": '), {}, "tool call 0 of message 1 must be a JSON object"),
        (calling("[1]"), {}, "must be a JSON object"),
        (calling("[" * 10**5), {}, "must be a JSON object"),
        (calling({}), {"continue_final_message": True}, "tool_calls"),
        ([HELLO[0] | {"reasoning": "a", "thinking": "b"}], {}, "one str"),
        ([HELLO[0] | {"extra": DEEP}], {}, "64 levels"),
        (HELLO * 16_385, {}, "16,384"),
        (HELLO, {"tools": TOOLS * 1025}, "1,024"),
        (HELLO, {"tools": [{"type": "function"}]}, "tool 0 needs"),
        (HELLO, {"chat_template_kwargs": {"tools": TOOLS}}, "as an argument"),
    ],
    ids=range(10),
)
def test_what_cannot_be_rendered_is_named(messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        BYTES.encode_chat(messages, **options)


def test_a_message_that_the_template_leaves_out_cannot_be_continued():
    tokenizer = Tokenizer(byte_level(), SPECIAL, saying(""))
    with pytest.raises(ValueError, match="nothing to continue"):
        tokenizer.encode_chat([*HELLO, HELLO[0] | {"content": ""}], continue_final_message=True)


@pytest.mark.parametrize("in_files", [False, True])
def test_tools_choose_the_tool_use_template(tmp_path, in_files):
    (tmp_path / "tokenizer.json").write_text(byte_level())
    default, tool_use = saying("a"), saying("{{ tools[0].function.name }}")
    if in_files:
        (tmp_path / "chat_template.jinja").write_text(default)
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(tool_use)
    else:
        named = [
            {"name": "tool_use", "template": tool_use},
            {"name": "default", "template": default},
        ]
        write(tmp_path / "tokenizer_config.json", chat_template=named)
    read = read_tokenizer(Files(tmp_path))
    for tokenizer in (read, pickle.loads(pickle.dumps(read)), Tokenizer(**contents_of(read))):
        assert tokenizer.encode_chat(HELLO) == byte_ids(b"aHello")
        assert tokenizer.encode_chat(HELLO, tools=TOOLS) == byte_ids(b"weatherHello")


@pytest.mark.parametrize("start", ["", "<bos>", "<bos><bos>"])
def test_gemma4_starts_with_exactly_one_bos(tmp_path, start):
    (tmp_path / "tokenizer.json").write_text(definition(["a"], post_processor=None))
    write(tmp_path / "tokenizer_config.json", **SPECIAL, chat_template=saying(start))
    assert read_tokenizer(Files(tmp_path)).encode("a") == [2]
    write(tmp_path / "config.json", model_type="gemma4_text")
    by_config = Tokenizer(**contents_of(read_tokenizer(Files(tmp_path))))
    by_tokens = Tokenizer(definition(["a", "<|turn>"], post_processor=None), SPECIAL, saying(start))
    for tokenizer in (by_config, by_tokens):
        asked = [{"role": "user", "content": "a"}]
        assert tokenizer.encode(start + "a") == tokenizer.encode_chat(asked) == [BOS, 2]
        assert tokenizer.encode_continuation("a") == [2]


@pytest.mark.parametrize("case", GOLDEN["spaces"])
def test_sentencepiece_spaces_are_as_in_transformers(tmp_path, case):
    write(tmp_path / "tokenizer.json", **GOLDEN["llama_definition"])
    write(tmp_path / "tokenizer_config.json", **case["config"])
    tokenizer = read_tokenizer(Files(tmp_path))
    assert {x: tokenizer.encode(x, add_special_tokens=False) for x in case["ids"]} == case["ids"]


def test_a_generation_config_is_applied_or_named():
    stored = {"repetition_penalty": 1.1, "suppress_tokens": [7], "top_k": -1}
    unapplied = {"num_beams": 4, "typical_p": 1.0, "bad_words_ids": [[3]], "min_length": 0}
    with pytest.warns(UserWarning, match="not applied: num_beams$"):
        assert sampling_defaults(stored | unapplied) == stored | {
            "top_k": 0,
            "suppress_tokens": [7, 3],
        }


@pytest.mark.parametrize("unit", ["a b", "😀", "<eos>"])
def test_a_count_by_pieces_never_passes_the_true_one(unit):
    long = unit * (100_000 // len(unit))
    count = len(BYTES.encode(long, add_special_tokens=False))
    assert count_past(BYTES, long, count) is None
    assert count // 2 < count_past(BYTES, long, count // 2) < count


def test_only_the_start_of_a_huge_text_is_counted():
    with mock.patch.object(BYTES, "encode", wraps=BYTES.encode) as encode:
        assert count_past(BYTES, "a" * 2**24, 8192) > 8192
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 2**16


def test_a_template_that_adds_the_arguments_to_a_string_gets_their_json():
    template = "{% set f = messages[0].tool_calls[0].function %}{{ f.name + f.arguments + '>' }}"
    call = {"function": {"name": "f", "arguments": '{"city": "Zürich"}'}}
    tokenizer = Tokenizer(tokenizer_of(FAMILIES[0]).definition, chat_template=template)
    ids = tokenizer.encode_chat([{"role": "assistant", "tool_calls": [call]}])
    assert tokenizer.decode(ids) == 'f{"city": "Zürich"}>'
