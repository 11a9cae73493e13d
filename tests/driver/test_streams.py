"""Streams and stop strings."""

import jax.numpy as jnp
import pytest

import jaxpaged as jp
from jaxpaged.text.tokenizer import Tokenizer
from tests.support import LETTERS, assert_no_page_lost, engine, ids, with_letters
from tests.text.test_text import EMOJI, SPECIAL, byte_ids, sentencepiece

PROMPT = ids(0, 20)


def params(**options):
    return jp.SamplingParams(seed=0, temperature=5, max_tokens=30, ignore_eos=True, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jp.load_model(with_letters(tmp_path_factory.mktemp("letters")))


@pytest.fixture
def llm(model):
    yield (llm := engine(model))
    assert_no_page_lost(llm)


def test_a_stream_joins_to_the_reply_while_other_calls_go_on(llm):
    [whole] = llm.generate(PROMPT, params())[0].outputs
    assert whole.text == "".join(LETTERS[token - 2] for token in whole.token_ids)
    stream = llm.stream(PROMPT, params())
    pieces = [next(stream), next(stream)]
    assert pieces == list(whole.text[:2])
    llm.context(ids(1, 40)).fork().rewind(3)
    assert "".join([*pieces, *stream]) == whole.text


@pytest.mark.parametrize("read", [0, 3])
def test_a_dropped_stream_frees_its_pages(llm, read):
    stream = llm.stream(PROMPT, params())
    for _ in range(read):
        next(stream)
    del stream
    assert_no_page_lost(llm)


def test_a_stream_checks_its_arguments_at_once(llm):
    with pytest.raises(ValueError, match="empty"):
        llm.stream("")
    with pytest.raises(ValueError, match="n=1"):
        llm.stream(PROMPT, params(n=2))


def test_a_stop_string_across_tokens(llm):
    [whole] = llm.generate(PROMPT, params())[0].outputs
    text = whole.text
    stopping = params(stop=[text[20:22], text[9:11], text[8:11], text[3:5] + "never"])
    [output] = llm.generate(PROMPT, stopping, keep=True)[0].outputs
    assert (output.text, output.finish_reason) == (text[:8], "stop")
    assert output.token_ids == whole.token_ids[:11]
    with output.context as context:
        assert context.token_ids == PROMPT + whole.token_ids[:11]
    assert "".join(llm.stream(PROMPT, stopping)) == text[:8]
    assert "".join(llm.stream(PROMPT, params(stop=text[-2:] + "never"))) == text


def test_only_the_first_text_of_a_context_gets_a_bos(llm):
    with llm.context(LETTERS[5]) as ctx:
        ctx.extend(LETTERS[6])
        assert ctx.token_ids == [0, 7, 8]


def test_chat_takes_one_conversation_or_a_list(llm):
    first, second = ([{"role": "user", "content": LETTERS[x]}] for x in (5, 6))
    results = llm.chat([first, second], params())
    assert [x.prompt_token_ids for x in results] == [[0, 7, 11], [0, 8, 11]]
    assert llm.chat(second, params())[0].outputs[0].token_ids == results[1].outputs[0].token_ids
    with pytest.raises(TypeError, match="list of messages"):
        llm.chat("Hello")


def test_a_character_of_four_tokens_is_streamed_whole():
    def spell(generated, count, logits):
        return logits.at[jnp.array(byte_ids(EMOJI))[count % 4]].set(1e9)

    spelling = jp.SamplingParams(max_tokens=8, logits_processor=spell)
    llm = engine(tokenizer=Tokenizer(sentencepiece(), SPECIAL))
    assert list(llm.stream(byte_ids(b"smile"), spelling)) == ["😀", "😀"]


def test_a_paused_stream_gives_way_to_a_restore(llm, tmp_path):
    with llm.context(ids(0, 200)) as ctx:
        ctx.save(tmp_path)
    whole = llm.generate(ids(1, 200), params())[0].outputs[0].text
    stream = llm.stream(ids(1, 200), params())
    first = next(stream)
    llm.restore(tmp_path).close()
    assert first + "".join(stream) == whole
