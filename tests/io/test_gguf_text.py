"""Tokenizers, templates and end tokens from GGUF metadata."""

import pytest
from gguf import TokenType

from experiments.tools.write_gguf import convert
from jaxpaged.io.checkpoint import load_model, open_checkpoint
from jaxpaged.io.gguf.text import PRE_TOKENIZERS, read_gguf_text
from jaxpaged.io.hf.files import Files
from jaxpaged.io.hf.text import read_text_assets
from tests.io.gguf_helpers import TEXTS, written
from tests.io.test_checkpoint import assert_refused
from tests.support import SMOLLM, cases

CONTROL = ["<unk>", "<s>", "</s>", "<end_of_turn>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
SCORES = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -1.0, "▁a": -2.0}
PIECES = [*CONTROL, *BYTES, *SCORES, "<b>", "[PAD]"]
KINDS = {"CONTROL": 4, "BYTE": 256, "NORMAL": len(SCORES), "USER_DEFINED": 1, "UNUSED": 1}

# GPT-2's alphabet: a printable byte stands for itself, and the rest for U+0100 onwards.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
ALPHABET = [*map(chr, PRINTABLE), *(chr(256 + index) for index in range(256 - len(PRINTABLE)))]
MERGES = ["1 2", "12 3", "123 4", "a B", ". Ċ"]
WORDS = ["<|begin|>", "<|eot_id|>", *ALPHABET, *(x.replace(" ", "") for x in MERGES), "xyz"]


def keys(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items() if value is not None}


def sentencepiece(**changes):
    types = [int(TokenType[kind]) for kind, count in KINDS.items() for _ in range(count)]
    scores = [SCORES.get(piece, 0.0) for piece in PIECES]
    values = {"model": "llama", "tokens": PIECES, "token_type": types, "scores": scores}
    return keys(**values | {"bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0} | changes)


def byte_level(pre):
    types = [int(TokenType.CONTROL)] * 2 + [int(TokenType.NORMAL)] * (len(WORDS) - 2)
    return keys(
        model="gpt2", pre=pre, tokens=WORDS, token_type=types, merges=MERGES, bos_token_id=0
    )


def pieces(metadata, text):
    tokens = metadata["tokenizer.ggml.tokens"]
    return " ".join(tokens[index] for index in read_gguf_text(metadata).tokenizer.encode(text))


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    assert pieces(sentencepiece(), "abc é") == "<s> ▁a bc ▁ <0xC3> <0xA9>"
    bare = sentencepiece(add_space_prefix=False, add_bos_token=False, add_eos_token=True)
    assert pieces(bare, "abc<b>ab") == "a bc <b> ab </s>"


def test_gemma4_merges_in_the_listed_order():
    metadata = sentencepiece(model="gemma4", merges=["a b", "b c", "▁ a"])
    assert pieces(metadata, "abc a\n") == "<s> ab c ▁a <0x0A>"


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "1234 Ċ aB . Ċ x y z"),
        ("smollm", "1 2 3 4 Ċ aB . Ċ x y z"),
        ("qwen2", "1 2 3 4 Ċ aB .Ċ x y z"),
        ("qwen35", "1 2 3 4 Ċ aB .Ċ x y z"),
        ("gpt-4o", "123 4 Ċ a B .Ċ xyz"),
        ("llama-bpe", "<|begin|> 123 4 Ċ aB .Ċ xyz"),
        ("tekken", "<|begin|> 1 2 3 4 Ċ a B .Ċ xyz"),
    ],
)
def test_the_pre_tokenizer_is_chosen_by_name(pre, expected):
    assert pieces(byte_level(pre), "1234\naB.\nxyz") == expected


@pytest.mark.parametrize("pre", [None, *PRE_TOKENIZERS])
def test_text_survives_a_round_trip(pre):
    tokenizer = read_gguf_text(byte_level(pre) if pre else sentencepiece()).tokenizer
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS


def test_only_ordinary_and_user_defined_tokens_have_text():
    tokenizer = read_gguf_text(sentencepiece()).tokenizer
    assert tokenizer.decode(map(PIECES.index, [*CONTROL, "a", "<b>", "[PAD]"])) == "a<b>"


def test_a_chat_uses_the_files_template_and_ends_at_the_end_of_a_turn(tmp_path):
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}<end_of_turn>{% endfor %}"
    metadata = sentencepiece(add_space_prefix=False) | {"tokenizer.chat_template": template}
    path = written(tmp_path, metadata=metadata | {"general.sampling.temp": 0.6})
    text = load_model(path).text
    chat = text.tokenizer.encode_chat([{"role": "user", "content": "ab"}])
    assert chat == [1, PIECES.index("ab"), 3]
    assert text.end_tokens == {2, 3}
    assert text.sampling_defaults == {"temperature": 0.6}
    assert text == load_model(path).text
    assert read_gguf_text(sentencepiece(eot_token_id=0)).end_tokens == {0, 2, 3}


def test_a_chat_without_a_template_is_refused():
    with pytest.raises(ValueError, match="no chat template"):
        read_gguf_text(sentencepiece()).tokenizer.encode_chat([{"role": "user", "content": "a"}])


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (byte_level("falcon"), "tokenizer.ggml.pre must .*qwen2.*not 'falcon'"),
        (byte_level(None), "tokenizer.ggml.pre is missing"),
        (byte_level("qwen2") | keys(merges=["no such"]), "not a tokenizer definition"),
        (sentencepiece(model="t5"), "tokenizer.ggml.model must .*not 't5'"),
        (sentencepiece(scores=[0.0]), "scores"),
        (sentencepiece(tokens=[1, 2]), "tokens"),
        (sentencepiece(tokens=["a" * 2000]), "longer than the limit"),
        (sentencepiece(eos_token_id=9999), "eos_token_id must be at most .*not 9999"),
        (sentencepiece(remove_extra_whitespaces=True), "remove_extra_whitespaces"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tokenizer_that_cannot_be_built_is_refused_by_name(tmp_path, metadata, cause):
    assert_refused(written(tmp_path, metadata=metadata), cause)


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2s_tokenizer_agrees_with_its_tokenizer_json():
    files = Files(SMOLLM)
    original = read_text_assets(files).tokenizer
    metadata, _ = convert(files.require("tokenizer.json").parent)
    built = read_gguf_text(metadata).tokenizer
    for text in [*TEXTS, "".join(TEXTS), "<|im_start|>user\n hi<|im_end|>"]:
        ids = original.encode(text)
        assert built.encode(text) == ids
        assert built.decode(ids) == original.decode(ids)
    for case in cases("smollm2-135m-instruct"):
        if "messages" in case:
            assert built.encode_chat(case["messages"]) == case["prompt_ids"]


def test_sampling_keys_apply_or_are_named():
    metadata = {"general.sampling.penalty_repeat": 1.25, "general.sampling.mirostat": 2}
    with pytest.warns(UserWarning, match="general.sampling.mirostat"):
        assert read_gguf_text(metadata).sampling_defaults == {"repetition_penalty": 1.25}


def test_suppressed_tokens_are_a_default(tmp_path):
    path = written(tmp_path, metadata=sentencepiece(suppress_tokens=[7, -1, 9]))
    assert open_checkpoint(path).text().sampling_defaults == {"suppress_tokens": [7, 9]}


def test_an_older_end_token_still_ends_a_reply_unless_it_is_text():
    assert read_gguf_text(sentencepiece(eos_token_id=3)).end_tokens == {2, 3}
    assert read_gguf_text(sentencepiece(eos_token_id=3, token_type=None)).end_tokens == {3}


def test_only_qwen35_keeps_a_combining_mark_in_its_word():
    def with_merge(pre):
        return byte_level(pre) | keys(tokens=[*WORDS[:-1], "xÌ"], merges=["x Ì"])

    assert [pieces(with_merge(x), "x\u0301") for x in ("qwen2", "qwen35")] == ["x Ì ģ", "xÌ ģ"]


@pytest.mark.parametrize(
    ("others", "ends"),
    [
        (["<|channel|>", "<|end|>"], ["<|return|>", "<|call|>"]),
        (["<|user|>"], ["<|return|>", "<|end|>"]),
        (["<|assistant|>"], ["<|endoftext|>", "<|user|>", "<|observation|>"]),
    ],
)
def test_the_vocabulary_shows_which_other_tokens_end_a_reply(others, ends):
    tokens = [*ends, *others]
    types = [int(TokenType.CONTROL)] * len(tokens)
    changes = keys(tokens=tokens, token_type=types, merges=[], eos_token_id=0)
    assert read_gguf_text(byte_level("gpt-4o") | changes).end_tokens == {*range(len(ends))}


def test_tools_choose_the_file_s_template_for_them():
    templates = {
        "tokenizer.chat_template": "a",
        "tokenizer.chat_template.tool_use": "{{ tools and 'b' }}",
    }
    tokenizer, hello = (
        read_gguf_text(sentencepiece() | templates).tokenizer,
        [{"role": "user", "content": ""}],
    )
    tools = [{"type": "function", "function": {"name": "f"}}]
    texts = [tokenizer.decode(tokenizer.encode_chat(hello, tools=x)) for x in (None, tools)]
    assert texts == ["a", "b"]


def test_gemma4_gets_one_bos_though_its_file_asks_for_none():
    metadata = sentencepiece(model="gemma4", merges=["b c"], add_bos_token=False)
    tokenizer = read_gguf_text(metadata).tokenizer
    assert [tokenizer.encode(x).count(1) for x in ("a", "<s>a")] == [1, 1]
