"""Tokenizers, templates and generation configs, as trainers and Mistral save them."""

import base64
import json
import math

import pytest

import jaxpaged as jp
from jaxpaged.io.checkpoint import open_checkpoint
from jaxpaged.io.hf.files import Files
from jaxpaged.io.hf.generation import sampling_defaults
from jaxpaged.io.hf.tokenizer import read_tokenizer
from tests.io.gguf_helpers import TEXTS
from tests.io.test_adapter import adapter
from tests.models.helpers import copy_of
from tests.text.test_text import SPECIAL, definition

VOCAB = ["<bos>", "<eos>", "a", "b", "<", ">"]
CONFIG, MAP = "tokenizer_config.json", "special_tokens_map.json"
END = {"eos_token": "<end>"}


def with_files(folder, files):
    for name, contents in files.items():
        text = json.dumps(contents) if isinstance(contents, dict) else contents
        (folder / name).write_bytes(text.encode())
    return folder


def listing(index, content):
    return {"added_tokens_decoder": {index: {"content": content, "special": True}}}


def sentencepiece_model(pieces):
    """In protobuf's encoding, for short pieces: a field for each, which holds one for its text."""
    return "".join(f"\n{chr(len(x) + 2)}\n{chr(len(x))}{x}" for x in pieces)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    files = {
        "tokenizer.json": definition(VOCAB[2:], decoder={"type": "Fuse"}),
        CONFIG: SPECIAL | {"chat_template": "base"},
        "generation_config.json": {"top_k": 5, "suppress_tokens": [4]},
    }
    return with_files(copy_of("llama", tmp_path_factory.mktemp("base"), eos_token_id=1), files)


@pytest.fixture
def adapted(base, tmp_path):
    return lambda files: open_checkpoint(base, adapter=with_files(adapter(tmp_path), files)).text()


@pytest.mark.parametrize(
    ("files", "end", "index"),
    [
        ({CONFIG: {"eos_token": "b"}}, "b", 3),
        ({MAP: {"eos_token": {"content": "b"}}, CONFIG: SPECIAL}, "b", 3),
        ({CONFIG: END | listing(6, "<end>")}, "<end>", 6),
        ({CONFIG: END | listing(1, "<end>")}, "<end>", 1),
        ({MAP: END, "added_tokens.json": {"<end>": 6}}, "<end>", 6),
        ({MAP: {"eos_token": "b"}, "tokenizer.model": sentencepiece_model(VOCAB)}, "b", 3),
        ({MAP: {"eos_token": "b"}, "vocab.json": {x: i for i, x in enumerate(VOCAB)}}, "b", 3),
        ({CONFIG: END | listing(3, "<end>"), "tokenizer.json": definition(["a"])}, "<end>", 3),
    ],
)
def test_an_adapters_end_token_and_template_apply(files, end, index, adapted):
    text = adapted(files | {"chat_template.jinja": "{{ bos_token }}a{{ eos_token }}"})
    assert text.end_tokens == {1, index}
    assert text.tokenizer.encode_chat([{"role": "user", "content": ""}]) == [0, 2, index]
    assert text.tokenizer.decode(text.tokenizer.encode(f"a{end}")) == "a"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({CONFIG: END}, "no file gives the id of its token '<end>'"),
        ({CONFIG: listing(2, "<end>")}, "'<end>' cannot have the id 2"),
        ({"added_tokens.json": {"<end>": 9}}, "'<end>' cannot have the id 9"),
        ({"added_tokens.json": {"<end>": "6"}}, "added_tokens.json is damaged"),
        ({"tokenizer.model": sentencepiece_model(VOCAB[::-1])}, "tokenizer.model has other tokens"),
        ({"tokenizer.model": "YQ== 0\n"}, "tokenizer.model .*no SentencePiece model"),
        ({"vocab.json": {"b": 2, "a": 3}}, "vocab.json has other tokens"),
        ({"generation_config.json": {"eos_token_id": 256}}, "token 256, but holds no embeddings"),
    ],
)
def test_an_adapter_whose_ids_cannot_be_known_is_refused(files, cause, adapted):
    with pytest.raises(jp.CheckpointError, match=cause):
        adapted(files)


def test_an_adapters_end_token_is_not_lost_for_want_of_a_tokenizer(tmp_path):
    with pytest.raises(jp.CheckpointError, match="neither it nor its base has a tokenizer"):
        open_checkpoint(with_files(adapter(tmp_path), {CONFIG: END})).text()


def test_an_adapters_config_says_what_surrounds_a_text(adapted):
    config = {"add_bos_token": False, "add_eos_token": True, "pad_token": "[PAD]"}
    assert adapted({CONFIG: config}).tokenizer.encode("a") == [2, 1]


def test_an_adapters_generation_config_replaces_the_bases(adapted):
    assert adapted({}).sampling_defaults == {"top_k": 5, "suppress_tokens": [4]}
    text = adapted({"generation_config.json": {"eos_token_id": [3], "top_p": 0.5}})
    assert text.end_tokens == {1, 3}
    assert text.sampling_defaults == {"top_p": 0.5, "suppress_tokens": [4]}


def test_each_place_of_a_template_wins_over_the_one_before(tmp_path):
    with_files(tmp_path, {"tokenizer.json": definition(["a"])})
    for name in ("processor_config.json", "chat_template.json", CONFIG, "chat_template.jinja"):
        with_files(tmp_path, {name: {"chat_template": name} if name.endswith("json") else name})
        assert read_tokenizer(Files(tmp_path)).chat_template == name


PIECES = [*(bytes([x]) for x in range(256)), b"bc", b"ab", b" a", b"abc", b"xyz", b"unused"]


def tekken(version="v3", **more):
    config = {"pattern": r" ?\p{L}+|\P{L}", "version": version, "default_num_special_tokens": 30}
    encoded = (base64.b64encode(x).decode() for x in PIECES)
    vocab = [{"rank": rank, "token_bytes": x} for rank, x in enumerate(encoded)]
    return {"tekken.json": {"config": config | {"default_vocab_size": 291}, "vocab": vocab} | more}


def test_tekken_gives_the_ids_of_mistrals_tokenizer(tmp_path):
    tokenizer = read_tokenizer(Files(with_files(tmp_path, tekken())))
    # The pair of the lowest rank joins first, and a word that is a token is taken whole.
    pieces = [b"xyz", b" a", b"bc", b"\n", b"abc", b"d", b".", *(bytes([x]) for x in b"unused")]
    assert tokenizer.encode("xyz abc\nabcd.unused") == [1, *(30 + PIECES.index(x) for x in pieces)]
    assert tokenizer.encode("[INST][TOOL_CONTENT]<SPECIAL_29></s>") == [1, 3, 19, 29, 2]
    assert tokenizer.eos_token_id == 2
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS


def test_a_later_tekken_lists_its_special_tokens(tmp_path):
    special = [{"rank": i, "token_str": x} for i, x in enumerate(["<s>", "</s>", "[THINK]"])]
    with_files(tmp_path, tekken("v13", special_tokens=special))
    assert read_tokenizer(Files(tmp_path)).encode("[THINK]") == [0, 2]
    for files, cause in ((tekken("v13"), "special_tokens"), (tekken(vocab=[{}]), "entry 0")):
        with pytest.raises(jp.CheckpointError, match=rf"tekken\.json is damaged.*{cause}"):
            read_tokenizer(Files(with_files(tmp_path, files)))


@pytest.mark.filterwarnings("error::UserWarning")
def test_stops_lengths_bans_and_biases_apply_and_are_saved(tmp_path):
    generation = {
        "stop_strings": "END",
        "min_new_tokens": 9,
        "max_new_tokens": 7,
        "eos_token_id": 1,
        "bad_words_ids": [[3], [1]],
        "sequence_bias": [[[4], -2.5], [[5], -math.inf]],
    }
    folder = with_files(copy_of("llama", tmp_path), {"generation_config.json": generation})
    model = jp.load_model(folder)
    assert jp.SamplingParams(**model.text.sampling_defaults) == jp.SamplingParams(
        stop="END", min_tokens=7, max_tokens=7, suppress_tokens=[3, 5], logit_bias={4: -2.5}
    )
    jp.save_model(model, tmp_path / "saved")
    assert open_checkpoint(tmp_path / "saved").text() == model.text


def test_rules_for_phrases_are_named_and_bad_rules_refused():
    with pytest.warns(UserWarning, match="not applied: bad_words_ids$"):
        assert sampling_defaults({"bad_words_ids": [[3, 4], [5]]}) == {"suppress_tokens": [5]}
    for key, value in {"stop_strings": [""], "bad_words_ids": [3], "sequence_bias": [[3]]}.items():
        with pytest.raises(ValueError, match=key):
            sampling_defaults({key: value})
