"""A little of everything that leans on a dependency. test_packaging.py runs it on the oldest."""

import pytest

import jaxpaged as jp
from tests.io.gguf_helpers import written
from tests.models.helpers import assert_same_model
from tests.support import DATA, LETTERS, assert_logits, engine, golden, greedy, tiny, with_letters
from tests.text.test_text import definition

pytestmark = pytest.mark.slow


def test_chat_a_constraint_and_saves(tmp_path):
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    folder = with_letters(tmp_path, definition(LETTERS, decoder=decoder))
    llm, tokens = engine(folder), golden()["tokens"].tolist()
    [reply] = llm.chat([{"role": "user", "content": LETTERS[3]}], greedy(3))
    assert reply.prompt_token_ids[-2:] == [5, 11] and len(reply.outputs[0].token_ids) == 3
    choices = [LETTERS[4] * 2, LETTERS[7] * 3]
    [chosen] = llm.generate(LETTERS[3], jp.SamplingParams(choices=choices, max_tokens=8))
    assert chosen.outputs[0].text in choices

    llm.restore(DATA / "context-v1").save(tmp_path / "[context]")
    logits = llm.restore(tmp_path / "[context]").extend(tokens[28:40], all_logits=True)
    assert_logits(logits, golden()["logits"][28:40])


def test_a_gguf_and_a_saved_model(tmp_path):
    model, tokens = jp.load_model(written(tmp_path)), golden("llama")["tokens"].tolist()
    assert_logits(
        engine(model, num_pages=8).context(tokens[:9]).logits, golden("llama")["logits"][8]
    )
    jp.save_model(tiny("llama"), tmp_path / "saved")
    assert_same_model(jp.load_model(tmp_path / "saved"), tiny("llama"))
