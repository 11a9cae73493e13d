"""``--speculate``, in the command and in the server."""

import openai
import pytest

import jaxpaged as jp
from jaxpaged.cli import main
from tests.cli.test_generate import SIZES
from tests.server import checkpoint
from tests.server.process import serving
from tests.server.test_server import QUESTION, TOOLS
from tests.speculation.scenarios import Twins
from tests.support import LETTERS, with_letters

asked = []


def fives(token_ids, most):
    asked.append(most)
    return [5] * most


def refuses_a_question_mark(token_ids, most):
    if ord("?") + 2 in token_ids[:4]:
        raise KeyError("no guess")
    return [ord("a") + 2] * most


def test_generate_prints_the_same_reply(tmp_path, capsys):
    folder, printed = str(with_letters(tmp_path)), set()
    command = ["generate", LETTERS[3], "--model", folder, "--seed=0", "--max-tokens=20", *SIZES]
    for drafter in (None, "ngram", folder, f"{__name__}:fives"):
        assert main(command + ["--speculate", drafter] * bool(drafter)) == 0
        printed.add(capsys.readouterr().out)
    assert len(printed) == 1 and len(printed.pop()) > 10 and asked


@pytest.mark.slow
def test_reasoning_and_calls_are_read_as_without_guesses(tmp_path):
    twins = Twins(checkpoint.write(tmp_path), chance=1, num_pages=24)
    params = jp.SamplingParams(**checkpoint.THINKS_AND_CALLS)
    [called] = twins.run(lambda llm: llm.chat(QUESTION, params, tools=TOOLS))
    assert called.outputs[0].message["tool_calls"]

    params = jp.SamplingParams(
        regex="[a-z]{12}", logit_bias={checkpoint.THINK: 90}, repetition_penalty=3, seed=0
    )
    [answered] = twins.run(lambda llm: llm.chat(QUESTION, params))
    message = answered.outputs[0].message
    assert message["reasoning"] == "Hm." and len(message["content"]) == 12


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_the_server_gives_the_same_replies_and_outlives_a_drafters_error(tmp_path):
    llm = jp.LLM(folder := checkpoint.write(tmp_path), max_seqs=4, chunk_size=32, num_pages=24)
    options = {"max_tokens": 40, "seed": 3, "logit_bias": {ord("a") + 2: 12}}
    [want] = llm.generate("Hi", llm.default_params(**options))[0].outputs
    assert "aa" in want.text and set(want.text) != {"a"}
    flags = ["--model", folder, "--num-pages", 512, *checkpoint.FLAGS]
    flags += ["--speculate", "tests.speculation.test_commands:refuses_a_question_mark"]
    with serving(*flags) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client:
        create = client.with_options(max_retries=0).completions.create
        with pytest.raises(openai.InternalServerError, match="no guess"):
            create(model="tiny", prompt="?", **options)
        assert create(model="tiny", prompt="Hi", **options).choices[0].text == want.text
        events = create(model="tiny", prompt="Hi", stream=True, **options)
        assert "".join(event.choices[0].text for event in events) == want.text
