"""``JaxPagedLM`` and the server, against the harness's own transformers backend.

The harness takes seconds to import, so only a test that runs imports it.
"""

import json
import random
from types import SimpleNamespace

import pytest

import jaxpaged as jp
from tests.lm_eval import local
from tests.methods import oracle
from tests.server import checkpoint as scripted
from tests.server.process import serving
from tests.support import assert_no_page_lost, engine, tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:some contexts lose")]
GOLDEN = json.loads(local.GOLDEN.read_text())
ONE_TOKEN = jp.TopTokens(1, jp.scores.KeyNorm())


def wrapped(model, variables=local.VARIABLES, **options):
    from jaxpaged.lm_eval import JaxPagedLM

    llm = engine(model, **{"num_pages": 24, "max_len": local.WINDOW} | options)
    return JaxPagedLM(llm, chat_template_kwargs=variables)


def requests(*arguments):
    return [SimpleNamespace(args=x) for x in arguments]


def assert_golden(results, run):
    got = local.answers(results)
    assert got.keys() == GOLDEN[run].keys()
    for task, rows in GOLDEN[run].items():
        for (prompt, answer), (want_prompt, want) in zip(got[task], rows, strict=True):
            assert prompt == want_prompt
            close = want if isinstance(want, str) else pytest.approx(want, rel=1e-5, abs=1e-3)
            assert answer == close, (task, prompt)


@pytest.fixture(scope="module")
def model(checkpoint):
    return wrapped(checkpoint)


@pytest.mark.parametrize("run", local.RUNS)
def test_each_sample_is_as_with_transformers(model, run):
    results = local.evaluate(model, **local.RUNS[run])
    assert_golden(results, run)
    assert results["config"]["settings"] == model.llm.settings
    assert_no_page_lost(model.llm)


def test_each_sample_is_the_same_through_the_server(checkpoint, model, monkeypatch):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    class Client(LocalCompletionsAPI):
        """With our tokenizer, where the harness would import transformers for one."""

        prefix_token_id = model.prefix_token_id
        apply_chat_template = model.apply_chat_template

        def tok_encode(self, string, add_special_tokens=None):
            if isinstance(string, str):
                return model.tok_encode(string, add_special_tokens)
            return [model.tok_encode(x) for x in string]

        def generate_until(self, requests):
            with monkeypatch.context() as patch:
                patch.setattr(self, "max_length", local.WINDOW)
                return super().generate_until(requests)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    sizes = ["--num-pages", 24, "--max-seqs", 4, "--max-contexts", 16, "--chunk-size", 32]
    with serving("--model", checkpoint, *sizes) as url:
        client = Client(
            base_url=f"{url}/v1/completions",
            model=str(checkpoint),
            tokenizer_backend=None,
            max_length=local.WINDOW + 2,  # It keeps one token fewer, and counts a pair's last.
            batch_size=4,
            max_retries=1,
        )
        client.tokenizer, client.tokenized_requests = model.tokenizer, True
        for run, options in local.RUNS.items():
            assert_golden(local.evaluate(client, **options), run)


def test_a_question_is_computed_once_even_across_batches(checkpoint, monkeypatch):
    monkeypatch.setattr("jaxpaged.lm_eval._TOKENS_AT_ONCE", 1)
    model = wrapped(checkpoint, prefix_cache=False)
    model.loglikelihood(requests(*((x * 40, y) for y in "1234" for x in "AB")))
    assert model.llm.stats().prefill_tokens == 2 * (40 + 4)


def test_every_answer_reaches_the_harness_s_cache(checkpoint, tmp_path):
    from lm_eval.api.model import CachingLM

    model = wrapped(checkpoint)
    cached = CachingLM(model, str(tmp_path / "cache.db"))
    asked = {
        "loglikelihood": requests(("A", "B")),
        "loglikelihood_rolling": requests(("AB",)),
        "generate_until": requests(("A", {"max_gen_toks": 2})),
    }
    first = {kind: getattr(model, kind)(x) for kind, x in asked.items()}
    model.llm.close()
    assert {kind: getattr(cached, kind)(x) for kind, x in asked.items()} == first
    CachingLM(wrapped(checkpoint, max_seqs=2), str(tmp_path / "cache.db"))
    with pytest.raises(ValueError, match="from another retention"):
        CachingLM(wrapped(checkpoint, retention=ONE_TOKEN), str(tmp_path / "cache.db"))


def test_repeats_differ_and_the_harness_s_seed_repeats_them(model):
    def replies(**options):
        random.seed(0)
        sampled = {"do_sample": True, "temperature": 9, "max_gen_toks": 6, "num_beams": 1}
        return model.generate_until(requests(*[("A", sampled | options)] * 3))

    assert replies() == replies() and len(set(replies())) == 3
    assert replies(top_k=1) == replies(do_sample=False)
    assert replies(max_length=2 + 3) == replies(max_gen_toks=3) != replies()


def test_requests_that_render_differently_are_cached_apart(checkpoint, model):
    tokenizer = model.tokenizer
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    template += "{% for m in messages %}{{ m.content }}{% endfor %}"
    strict = type(tokenizer)(tokenizer.definition, tokenizer.special_tokens, template)
    others = wrapped(checkpoint, None), wrapped(checkpoint, tokenizer=strict)
    assert len({x.tokenizer_name for x in (model, wrapped(checkpoint), *others)}) == 3
    assert model.chat_template(True) == local.TEMPLATE
    messages = [{"role": role, "content": role} for role in ("system", "user")]
    assert others[1].apply_chat_template(messages) == "system\n\nuser"


def test_the_harness_makes_it_by_name(checkpoint, model):
    from lm_eval.api.registry import get_model

    made = get_model("jaxpaged").create_from_arg_string(f"pretrained={checkpoint},num_pages=5")
    assert made.max_length == 80
    for kind in (made.loglikelihood, made.loglikelihood_rolling):
        with pytest.raises(ValueError, match="the pools hold 80"):
            kind(requests(("A" * 90, "B")))
    assert get_model("local-completions")  # Ours has not hidden the harness's own.


@pytest.mark.parametrize(
    ("kind", "arguments", "cause"),
    [
        ("generate_until", ("A", {"num_beams": 4}), "cannot generate with num_beams"),
        ("generate_until", ("A", {"do_sample": True}), "temperature above 0"),
        ("generate_until", ("A", {"max_gen_toks": 96}), "96 tokens.*max_len is 96"),
        ("loglikelihood", ("A", "B" * 97), "97 tokens.*max_len is 96"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_work(model, kind, arguments, cause):
    good = ("A", "B") if kind == "loglikelihood" else ("A", {"max_gen_toks": 1})
    if kind == "generate_until":
        arguments = arguments[0], {"max_gen_toks": 1} | arguments[1]
    before = model.llm.stats().prefill_tokens
    with pytest.raises(ValueError, match=cause):
        getattr(model, kind)(requests(good, arguments))
    assert model.llm.stats().prefill_tokens == before


def test_it_refuses_a_perplexity_that_no_policy_shaped_and_a_model_with_no_text(checkpoint):
    with pytest.raises(ValueError, match="acts only after a prompt"):
        wrapped(checkpoint, sparse=jp.Quest(2, 1)).loglikelihood_rolling(requests(("AB",)))
    with pytest.raises(ValueError, match="no tokenizer"):
        wrapped(tiny("llama"))


def test_the_harness_s_usual_arguments_are_honoured_or_refused_by_name(checkpoint):
    from jaxpaged.lm_eval import JaxPagedLM

    usual = "add_bos_token=False,max_length=64,dtype=auto,trust_remote_code=True,revision=main"
    arguments = f"pretrained={checkpoint},{usual},enable_thinking=False,batch_size=auto"
    made = JaxPagedLM.create_from_arg_string(arguments)
    assert made.max_length == 64 and made.tokenizer.bos_token_id not in made.tok_encode("A")
    assert made.apply_chat_template([{"role": "user", "content": "A"}]).endswith("a:")
    with pytest.raises(ValueError, match="cannot take load_in_4bit"):
        JaxPagedLM.create_from_arg_string(f"{arguments},load_in_4bit=True")


def test_a_pair_with_no_token_past_the_seam_is_scored(model):
    [t], [h] = (model.tokenizer.encode_continuation(x) for x in "th")
    [want] = model.llm.loglikelihood([[0, t]], [[h]])
    merged, *empty = model.loglikelihood(requests(("t", "h"), ("t", ""), ("", "")))
    assert merged == (pytest.approx(want.total), want.is_greedy) and empty == [(0, True)] * 2


def test_the_first_token_of_a_reply_feels_the_policy(checkpoint):
    model, prompts = wrapped(checkpoint, retention=ONE_TOKEN), [f"Key {x}. Key" for x in range(4)]
    replies = model.generate_until(requests(*((x, {"max_gen_toks": 1}) for x in prompts)))

    def best(ids, edits):
        return model.tokenizer.decode([int(oracle.logits(ids, edits, tiny("llama"))[-1].argmax())])

    each = [model.tok_encode(x) for x in prompts]
    assert replies == [best(ids, [(len(ids) - 1, ONE_TOKEN)]) for ids in each]
    assert replies != [best(ids, []) for ids in each]


def test_stops_and_scores_belong_to_what_follows_the_reasoning(tmp_path):
    # With these defaults it says "<think>Hm.</think>A.", in three tokens.
    biases = [[[scripted.THINK], 900], [[2 + ord("A")], 600], [[2 + ord(".")], 300]]
    defaults = {"sequence_bias": biases, "repetition_penalty": 100}
    (scripted.write(tmp_path) / "generation_config.json").write_text(json.dumps(defaults))
    model = wrapped(tmp_path)
    assert model.generate_until(requests(("?", {"until": ["."], "max_gen_toks": 4}))) == ["A"]
    opened, closed = model.loglikelihood(requests(("<think>", "B"), ("<think>\n</think>\n\n", "B")))
    assert opened[0] == pytest.approx(closed[0], abs=1e-3)
