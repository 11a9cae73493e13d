"""Tokenizers, chat templates, streamed text and end tokens."""

import json
import pickle
from unittest import mock

import jax
import numpy as np
import pytest
import tokenizers
from flax import nnx

from jaxpaged.errors import CheckpointError
from jaxpaged.io.checkpoint import load_model
from jaxpaged.text.tokenizer import Tokenizer
from tests.models.helpers import copy_of

SPECIAL = {"bos_token": "<bos>", "eos_token": "<eos>"}
BOS, EOS = 0, 1
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
HELLO = [{"role": "user", "content": "Hello"}]
EMOJI = "😀".encode()


def saying(text):
    """A template that shows this text, and then the first message."""
    return text + "{{ messages[0].content }}"


def definition(pieces, merges=(), byte_fallback=False, **parts):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bos, text = {"SpecialToken": {"id": "<bos>", "type_id": 0}}, {"id": "A", "type_id": 0}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [
                {"id": index, "content": token, "special": True, **flags}
                for index, token in enumerate(SPECIAL.values())
            ],
            "model": {
                "type": "BPE",
                "vocab": {x: i for i, x in enumerate([*SPECIAL.values(), *pieces])},
                "merges": list(merges),
                "byte_fallback": byte_fallback,
            },
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [bos, {"Sequence": text}],
                "pair": [bos, {"Sequence": text}, {"Sequence": {"id": "B", "type_id": 0}}],
                "special_tokens": {"<bos>": {"id": "<bos>", "ids": [BOS], "tokens": ["<bos>"]}},
            },
            **parts,
        }
    )


def byte_ids(data):
    return [2 + byte for byte in data]


def sentencepiece(**parts):
    """Like Llama 2's: a token for each byte, and a first space that decoding strips."""
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    return definition(
        [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"],
        merges=[["▁", "a"]],
        byte_fallback=True,
        decoder={"type": "Sequence", "decoders": decoders},
        **{"normalizer": spaces} | parts,
    )


def byte_level():
    """Like GPT-2's. Ids 258 and 259 are the emoji's halves, and 260 ends one and starts another."""
    hidden = [*range(33), *range(127, 161), 173]
    letters = [chr(256 + hidden.index(x)) if x in hidden else chr(x) for x in range(256)]
    a, b, c, d = (letters[byte] for byte in EMOJI)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    merges = [[a, b], [c, d], [c + d, a + b]]
    return definition([*letters, *map("".join, merges)], merges, pre_tokenizer=level, decoder=level)


PIECES = Tokenizer(sentencepiece(), SPECIAL, TEMPLATE)
BYTES = Tokenizer(byte_level(), SPECIAL, TEMPLATE)


def streamed(tokenizer, ids, prompt=()):
    stream = tokenizer.stream(prompt)
    return [*map(stream.push, ids), stream.flush()]


def test_every_kind_of_prompt_gets_exactly_one_bos():
    expected = [BOS, *byte_ids(b"Hello")]
    assert BYTES.encode("Hello") == BYTES.encode("<bos>Hello") == expected
    assert BYTES.encode_chat(HELLO) == expected
    assert BYTES.encode("Hello", add_special_tokens=False) == expected[1:]


PREPEND = [{"type": "Prepend", "prepend": "▁"}, json.loads(sentencepiece())["normalizer"]]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


@pytest.mark.parametrize(
    "text",
    [
        sentencepiece(normalizer={"type": "Sequence", "normalizers": PREPEND}),
        sentencepiece(normalizer=None, pre_tokenizer=METASPACE),
        byte_level().replace('"add_prefix_space": false', '"add_prefix_space": true'),
    ],
    ids=["prepend", "metaspace", "byte level"],
)
def test_only_a_first_text_gets_a_space_in_front(text):
    tokenizer = Tokenizer(text, SPECIAL)
    walk = tokenizer.encode("walk")
    assert tokenizer.decode(walk + tokenizer.encode("ing")).strip() == "walk ing"
    for more in ("ing", " a dog"):
        assert tokenizer.decode(walk + tokenizer.encode_continuation(more)).strip() == "walk" + more


def test_stored_truncation_and_padding_are_ignored():
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 32}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 1, "pad_type_id": 0, "pad_token": "<eos>"}
    tokenizer = Tokenizer(sentencepiece(truncation=truncation, padding=padding), SPECIAL)
    assert tokenizer.encode("Hello there") == PIECES.encode("Hello there")


def test_decoding_skips_special_tokens_and_ids_past_the_vocabulary():
    assert BYTES.decode(np.array([BOS, *byte_ids(b"hi"), 9999, EOS])) == "hi"


def test_the_library_reads_the_json_of_a_tokenizer():
    library = tokenizers.Tokenizer.from_str(PIECES.definition)
    assert json.loads(library.to_str())["model"]["vocab"]["▁a"] == PIECES.encode(" a")[-1] == 260


def test_what_is_not_text_is_refused():
    with pytest.raises(TypeError, match="bytes"):
        BYTES.encode(b"hi")
    with pytest.raises(ValueError, match="surrogate"):
        BYTES.encode("\ud83d")


def test_a_split_character_is_streamed_once_and_whole():
    assert streamed(BYTES, [258, 259]) == ["", "😀", ""]
    for tokenizer in (BYTES, PIECES):
        assert streamed(tokenizer, byte_ids(EMOJI * 2)) == ["", "", "", "😀"] * 2 + [""]
        assert streamed(tokenizer, byte_ids(EMOJI[2:]), byte_ids(EMOJI[:2])) == ["", "😀", ""]
        assert streamed(tokenizer, byte_ids(EMOJI[:1])) == ["", "\ufffd"]


def test_a_prompt_that_ends_inside_a_character_is_not_repeated():
    assert streamed(BYTES, byte_ids(EMOJI[2:]), byte_ids(b"hi" + EMOJI[:2])) == ["", "😀", ""]


def test_an_invalid_byte_does_not_end_a_stream():
    [word] = PIECES.encode(" a", add_special_tokens=False)
    assert "".join(streamed(PIECES, [*byte_ids(b"b\xff"), word, word])) == "b\ufffd\ufffd a a"


def test_a_prompt_that_ends_in_byte_tokens_does_not_garble_the_reply():
    assert "".join(streamed(PIECES, byte_ids("本".encode()), PIECES.encode("日本語"))) == "本"


def test_a_continuation_keeps_its_leading_space():
    [word] = PIECES.encode(" a", add_special_tokens=False)
    assert streamed(PIECES, [word, EOS, word], [BOS]) == ["a", "", " a", ""]
    assert streamed(PIECES, [word], [word] + [EOS] * 9) == [" a", ""]


def test_pieces_join_to_the_text_decoded_in_one_go():
    rng = np.random.default_rng(0)
    for _ in range(100):
        ids = rng.choice([EOS, 258, 259, 260, *byte_ids(b" a\xff" + EMOJI)], 60).tolist()
        assert "".join(streamed(BYTES, ids)) == BYTES.decode(ids)
        ids = PIECES.encode("".join(rng.choice(list("  a\né語😀\ufffd"), 30)))
        assert "".join(streamed(PIECES, ids)) == PIECES.decode(ids)


@pytest.mark.parametrize("token", [EOS, 260, *byte_ids(b"a\xff")])
def test_a_push_decodes_a_bounded_number_of_tokens(token):
    ids = [258] + [token] * 300
    with mock.patch.object(BYTES, "decode", wraps=BYTES.decode) as decode:
        pieces = streamed(BYTES, ids, byte_ids(b"a" * 300))
    assert max(len(call.args[0]) for call in decode.call_args_list) <= 32
    assert "".join(pieces) == BYTES.decode(ids)


def test_templates_have_the_environment_of_transformers():
    template = """\
    {% for m in messages %}
        {% generation %}{{ m | tojson }}{% endgeneration %}
        {% break %}
    {% endfor %}
{{ tools is none }} {{ add_generation_prompt }} {{ strftime_now('%%') }} {{ eos_token }}"""
    messages = [{"role": "user", "content": [{"type": "text", "text": "<é> {{ 1 }}"}]}]
    messages += [{"role": "user", "content": ""}]
    expected = '{"role": "user", "content": "<é> {{ 1 }}"}True True % <eos>'
    ids = Tokenizer(byte_level(), SPECIAL, template).encode_chat(messages)
    assert BYTES.decode(ids, skip_special_tokens=False) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "chat template failed"),
    ],
)
def test_a_template_that_fails_gives_its_reason(template, cause):
    with pytest.raises(ValueError, match=cause):
        Tokenizer(byte_level(), SPECIAL, template).encode_chat(HELLO)


@pytest.mark.parametrize(
    ("messages", "error", "cause"),
    [
        ("Hello", TypeError, "list of dicts"),
        ([], ValueError, "empty"),
        ([*HELLO, "Hello"], TypeError, "message 1"),
        ([{"content": "Hello"}], ValueError, "role"),
        ([{"role": "user"}], ValueError, "content"),
        ([{"role": "user", "content": 3}], ValueError, "content"),
        ([{"role": "user", "content": [{"type": "image"}]}], ValueError, "other than text"),
        ([HELLO[0] | {"extra": object()}], TypeError, "JSON"),
    ],
)
def test_malformed_messages_are_named(messages, error, cause):
    with pytest.raises(error, match=cause):
        BYTES.encode_chat(messages)


@pytest.fixture
def folder(tmp_path):
    copy_of("llama", tmp_path, eos_token_id=7, text_config={"eos_token_id": [8]})
    (tmp_path / "tokenizer.json").write_text(byte_level())
    write(
        tmp_path / "tokenizer_config.json",
        eos_token={"content": "<eos>"},
        chat_template=saying("a"),
    )
    return tmp_path


def write(path, **values):
    path.write_text(json.dumps(values))


def test_end_tokens_come_from_every_file(folder):
    write(folder / "generation_config.json", eos_token_id=[106, 50])
    assert load_model(folder).text.end_tokens == {EOS, 7, 8, 106, 50}
    assert load_model(folder, overrides={"eos_token_id": 3}).text.end_tokens == {3}


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"max_length": 20, "top_k": None}, {}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"top_k": 64, "top_p": 0.9}, {"top_k": 64, "top_p": 0.9}),
        ({"min_p": 0.1, "max_new_tokens": 9}, {"min_p": 0.1, "max_tokens": 9}),
    ],
)
def test_sampling_defaults(folder, stored, expected):
    write(folder / "generation_config.json", **stored)
    assert load_model(folder).text.sampling_defaults == expected


def test_where_a_template_comes_from(folder):
    def template():
        return load_model(folder).text.tokenizer.chat_template

    assert template() == saying("a")
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": "b"}]
    write(folder / "tokenizer_config.json", chat_template=named)
    assert template() == "b"
    (folder / "chat_template.jinja").write_text("c")
    assert template() == "c"


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("tokenizer.json", '{"model": ', "tokenizer.json is damaged"),
        ("tokenizer_config.json", '{"chat_template": 3}', "chat_template"),
        ("generation_config.json", '{"temperature": NaN}', "temperature must be finite.*not nan"),
    ],
)
def test_a_damaged_text_file_is_named(folder, name, contents, cause):
    (folder / name).write_text(contents)
    with pytest.raises(CheckpointError, match=cause):
        load_model(folder)


def test_text_travels_with_the_model_and_causes_no_second_trace(folder):
    model, traces = load_model(folder), []

    @jax.jit
    def identity(model):
        traces.append(None)
        return model

    updated = jax.tree.map(np.negative, model)
    copies = [load_model(folder), nnx.merge(*nnx.split(model)), nnx.clone(model), updated]
    for other in (model, identity(model), *copies):
        assert identity(other).text.tokenizer.encode_chat(HELLO) == byte_ids(b"aHello")
    assert len(traces) == 1
    assert pickle.loads(pickle.dumps(model.text)) == model.text
    (folder / "chat_template.jinja").write_text(saying("b"))
    assert identity(load_model(folder)).text.tokenizer.encode_chat(HELLO) == byte_ids(b"bHello")
