"""Messages through every call of an LLM, whose replies are scripted or biased."""

import json

import jax.numpy as jnp
import pytest

import jaxpaged as jp
from jaxpaged.text.tokenizer import Tokenizer
from tests.support import engine, greedy, with_letters
from tests.text.families import QUESTION, TOOLS, template
from tests.text.test_text import EOS, SPECIAL, definition

MARKERS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
CHARACTERS = ["\n", "ü", *map(chr, range(32, 127))]
REPLY = (
    '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{city:<|"|>Bern<|"|>}<tool_call|>'
)
OPTIONS = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture(scope="module")
def llm():
    parts = json.loads(definition([*MARKERS, *CHARACTERS], decoder={"type": "Fuse"}))
    added = parts["added_tokens"]
    added += [added[0] | {"id": i, "content": x} for i, x in enumerate(MARKERS, 2)]
    # Without the schemas, which would not fit the tiny model.
    source = template("gemma4").replace("notation(tool.function.parameters)", "''")
    return engine(tokenizer=Tokenizer(json.dumps(parts), SPECIAL, source))


@pytest.mark.slow
def test_a_call_streams_and_its_next_turn_reuses_the_cache(llm):
    ids = llm.tokenizer.encode(REPLY, add_special_tokens=False)

    def script(_, count, logits):
        return jnp.where(jnp.arange(len(logits)) == jnp.array(ids)[count], 0.0, -jnp.inf)

    params, updates = greedy(len(ids), logits_processor=script), []
    [first] = llm.chat(QUESTION, params, keep=True, **OPTIONS)
    [reply] = first.outputs
    [call] = reply.message["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": '{"city": "Bern"}'}
    assert (reply.message["reasoning"], reply.message["content"]) == ("Hm.", "")
    assert reply.text == "thought\nHm.\ncall:weather{city:Bern}"
    assert reply.context.token_ids == llm.encode(QUESTION, **OPTIONS) + ids

    whole = llm.submit(QUESTION, params, on_update=updates.append, **OPTIONS).result()
    deltas = [update.outputs[0].message for update in updates]
    assert whole.outputs[0].message == reply.message
    assert "".join(x.get("reasoning", "") for x in deltas) == "Hm."
    assert [x for delta in deltas for x in delta.get("tool_calls", [])] == [call | {"index": 0}]

    shown = greedy(len(ids), logits_processor=script, skip_special_tokens=False)
    assert "".join(llm.stream(QUESTION, shown, **OPTIONS)) == REPLY
    each = dict(llm.generate_each([(QUESTION, shown), "a"], greedy(1), **OPTIONS))
    assert (each[0].outputs[0].message, each[1].outputs[0].message) == (reply.message, None)

    result = {"role": "tool", "name": "weather", "tool_call_id": call["id"], "content": "21"}
    [second] = llm.chat([*QUESTION, reply.message, result], greedy(1), **OPTIONS)
    assert second.num_cached_tokens >= (len(reply.context) - 1) // 16 * 16


@pytest.mark.parametrize("skip", [True, False])
def test_a_stop_string_matches_a_special_token(llm, skip):
    params = greedy(4, logit_bias={EOS: 99}, stop="<eos><eos>", skip_special_tokens=skip)
    [reply] = llm.chat(QUESTION, params)[0].outputs
    assert (reply.token_ids, reply.text, reply.finish_reason) == ([EOS, EOS], "", "stop")


def test_a_stop_string_waits_for_the_answer_in_every_call(llm):
    ids = llm.tokenizer.encode("<|channel>thought\na.b<channel|>c.d", add_special_tokens=False)

    def script(_, count, logits):
        return jnp.where(jnp.arange(len(logits)) == jnp.array(ids)[count], 0.0, -jnp.inf)

    params = greedy(len(ids), logits_processor=script, stop=".")
    results = [*llm.chat(QUESTION, params), llm.submit(QUESTION, params).result()]
    results += [result for _, result in llm.generate_each([QUESTION], params)]
    for [reply] in (result.outputs for result in results):
        assert reply.message == {"role": "assistant", "content": "c", "reasoning": "a.b"}
        assert (reply.token_ids, reply.finish_reason) == (ids[:-1], "stop")
    assert "".join(llm.stream(QUESTION, params)) == "thought\na.bc"
    assert llm.generate([llm.encode(QUESTION)], params)[0].outputs[0].text == "thought\na"


def test_chat_keywords_need_messages(llm):
    assert llm.check(QUESTION, **OPTIONS) == llm.encode(QUESTION, **OPTIONS)
    for call in (llm.check, llm.encode, llm.stream, llm.submit):
        with pytest.raises(ValueError, match="go with messages"):
            call("a", tools=TOOLS)


def test_a_huge_text_is_refused_by_its_start(llm):
    huge = "a" * 2**23
    messages = [{"role": "user", "content": huge}]
    with llm.context("a") as context:
        calls = [llm.generate, llm.check, llm.context, llm.submit, context.extend]
        for call, prompt in [*((x, huge) for x in calls), (llm.chat, messages)]:
            with pytest.raises(ValueError, match=r"has over [\d,]+ tokens, but max_len is \d"):
                call(prompt)


@pytest.mark.slow
def test_the_generation_config_suppresses_tokens_and_may_keep_only_the_best(tmp_path):
    stored = {"suppress_tokens": [7, 9999], "top_p": 0, "max_new_tokens": 8}
    (with_letters(tmp_path) / "generation_config.json").write_text(json.dumps(stored))
    llm = engine(jp.load_model(tmp_path, dtype="float32"))
    bias = {7: 200, 8: 100}
    params = [greedy(8, logit_bias=bias), greedy(8, logit_bias=bias, suppress_tokens=[])]
    params += [llm.default_params(ignore_eos=True, temperature=x, seed=0) for x in (50, 0)]
    suppressed, own, hot, cold = (
        x.outputs[0].token_ids for x in llm.generate([[5, 6]] * 4, params)
    )
    assert (suppressed, own) == ([8] * 8, [7] * 8)
    assert hot == cold
