"""A real server process, against the library."""

import contextlib
import http.client
import json
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import jaxpaged as jp
from tests.server import checkpoint
from tests.server.process import started
from tests.support import greedy
from tests.text.test_text import EOS

# The client deprecates the completions route, which harnesses still use.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

KEY, SECRET = "open-sesame", "a private prompt"
QUESTION = [{"role": "user", "content": SECRET}]
CITY = {"$defs": {"City": {"enum": ["Bern", "Oslo"]}}}
CITY |= {"properties": {"city": {"$ref": "#/$defs/City"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
LONG = {"prompt": SECRET, "max_tokens": 2000, "ignore_eos": True}
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    return jp.LLM(folder, max_seqs=4, chunk_size=32, max_len=2048, num_pages=512)


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--max-body", "64KiB", "--max-queue", 12, "--max-choices", 8, "--max-unsent", 500]
    flags += ["--model", folder, "--num-pages", 512, "--no-prefix-cache", *checkpoint.FLAGS]
    with started(*flags, env={"JAXPAGED_API_KEY": KEY}) as server:
        assert server.health() == 503
        server.wait_until_ready()
        yield server
        assert SECRET not in server.log
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def sent(server, body=None, path=TEXT, key=KEY, method=None):
    """A connection whose reply is yet to be read."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    method = method or ("GET" if body is None else "POST")
    connection.request(method, path, data, {"Authorization": f"Bearer {key}"})
    return contextlib.closing(connection)


def ask(server, *arguments, **options):
    with sent(server, *arguments, **options) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(server, name, key=KEY, **labels):
    families = text_string_to_metric_families(ask(server, path="/metrics", key=key)[1])
    samples = [x for family in families for x in family.samples if x.name == f"jaxpaged_{name}"]
    return sum(x.value for x in samples if labels.items() <= x.labels.items())


def assert_idle(server):
    server.wait(lambda: metric(server, "requests_under_way") == 0, seconds=10)
    assert metric(server, "free_pages") == metric(server, "pool_pages") > 0


def test_a_chat_is_the_librarys_whole_and_streamed(client, llm):
    settings = {"n": 2, "seed": 3, "max_tokens": 20, "presence_penalty": 0.5}
    [want] = llm.chat(QUESTION, llm.default_params(logprobs=2, **settings))
    settings |= {"model": "tiny", "messages": QUESTION, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**settings)
    *chunks, last = client.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **settings
    )
    assert last.usage == whole.usage
    assert whole.usage.prompt_tokens == len(want.prompt_token_ids)
    assert whole.usage.completion_tokens == sum(len(x.token_ids) for x in want.outputs)
    for choice, output in zip(whole.choices, want.outputs, strict=True):
        parts = [x for chunk in chunks for x in chunk.choices if x.index == choice.index]
        assert parts[0].delta.role == "assistant"
        streamed = "".join(x.delta.content or "" for x in parts)
        assert streamed == choice.message.content == output.message["content"]
        assert parts[-1].finish_reason == choice.finish_reason == output.finish_reason
        for entries in (choice.logprobs.content, [x for y in parts for x in y.logprobs.content]):
            assert [x.logprob for x in entries] == pytest.approx(output.logprobs, abs=1e-3)
            for entry, token, top in zip(
                entries, output.token_ids, output.top_logprobs, strict=True
            ):
                assert entry.bytes == [token - 2] or not EOS < token < checkpoint.THINK
                got = [x.logprob for x in entry.top_logprobs]
                assert got == pytest.approx([*top.values()], abs=1e-3)


def test_default_lengths(client):
    settings = {"model": "tiny", "extra_body": {"ignore_eos": True}}
    assert client.completions.create(prompt="a", **settings).usage.completion_tokens == 16
    messages = [{"role": "user", "content": "a" * 1700}]
    assert client.chat.completions.create(messages=messages, **settings).usage.total_tokens == 2048


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_scores_its_prompts(client, llm, max_tokens, stream):
    prompts = ["aüb", [70, 71, EOS, 72], [70]]
    settings = {"max_tokens": max_tokens, "echo": True, "logprobs": 1, "logit_bias": {EOS: 100}}
    got = client.completions.create(model="tiny", prompt=prompts, stream=stream, **settings)
    choices = [x for chunk in (got if stream else [got]) for x in chunk.choices]
    first, second, third = sorted(choices, key=lambda x: x.index)
    assert (first.text, second.text, third.text) == ("aüb", "DEF", "D")
    tokens = ["<bos>", "a", "bytes:\\xc3", "bytes:\\xbc", "b", "<eos>"]
    assert first.logprobs.tokens == tokens[: 5 + max_tokens]
    assert first.logprobs.text_offset == [0, 0, 1, 1, 2, 3][: 5 + max_tokens]
    [want] = llm.generate([prompts[1]], greedy(0, prompt_logprobs=1))
    values, tops = second.logprobs.token_logprobs, second.logprobs.top_logprobs
    assert values[0] is tops[0] is None
    assert values[1:4] == pytest.approx(llm.score([prompts[1]])[0], abs=1e-3)
    best = [max(x.values()) for x in want.prompt_logprobs[1:]]
    assert [max(x.values()) for x in tops[1:4]] == pytest.approx(best, abs=1e-3)


def chat(client, stream, messages=QUESTION, **settings):
    settings |= {"model": "tiny", "messages": messages, "tools": TOOLS}
    if not stream:
        return client.chat.completions.create(**settings).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(stream=True, **settings):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_goes_round(client, llm, stream):
    choice = chat(client, stream, extra_body=checkpoint.THINKS_AND_CALLS)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", "Hm.")
    assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Bern"}')
    result = {"role": "tool", "tool_call_id": call.id, "content": "21"}
    got = chat(client, stream, [*QUESTION, choice.message, result], temperature=0, max_tokens=8)
    same = [{"role": "user", "content": f"{SECRET}weatherBern21"}]
    [want] = llm.chat(same, jp.SamplingParams(temperature=0, max_tokens=8), tools=TOOLS)
    assert got.message.content == want.outputs[0].message["content"]


@pytest.mark.parametrize("stream", [False, True])
def test_tool_choice_and_parallel_calls(client, stream):
    def calls(**settings):
        return chat(client, stream, max_tokens=400, seed=0, **settings).message.tool_calls or []

    twice = {"logit_bias": {checkpoint.CALL: 70, EOS: 100}, "extra_body": {"min_tokens": 2}}
    assert len(calls(**twice)) == 2
    # It would call for ever, if the first did not end it.
    one = chat(
        client, stream, parallel_tool_calls=False, logit_bias={checkpoint.CALL: 70}, max_tokens=5
    )
    assert (len(one.message.tool_calls), one.finish_reason) == (1, "tool_calls")
    assert calls(tool_choice="none", **twice) == []
    only = {"type": "function", "function": {"name": "time"}}
    [named] = calls(tool_choice=only, logit_bias={checkpoint.CALL: 70})  # It prefers the other.
    assert (named.function.name, named.function.arguments) == ("time", "{}")
    for parallel in (False, True):
        bias = {2 + ord("w"): 50, 2 + ord("]"): 50}
        [call] = calls(tool_choice="required", parallel_tool_calls=parallel, logit_bias=bias)
        assert call.function.name == "weather"
        assert json.loads(call.function.arguments) in ({"city": "Bern"}, {"city": "Oslo"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_under_a_format_may_answer_or_call(client, stream):
    schema = {"enum": [{"name": "time", "arguments": {}}]}  # It is the image of a call.
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}

    settings = {"response_format": form, "max_tokens": 200, "seed": 0}
    answer = chat(client, stream, logit_bias={2 + ord("{"): 50}, **settings)
    called = chat(client, stream, extra_body=checkpoint.THINKS_AND_CALLS, **settings)
    assert json.loads(answer.message.content) in schema["enum"] and not answer.message.tool_calls
    [call] = called.message.tool_calls
    assert (call.function.name, called.message.reasoning) == ("weather", "Hm.")
    assert (answer.finish_reason, called.finish_reason) == ("stop", "tool_calls")
    assert not called.message.content


def test_text_and_tokens_are_converted(server):
    def post(path, **body):
        return json.loads(ask(server, body, path)[1])

    ids = [byte + 2 for byte in "aü".encode()]
    got = post("/tokenize", prompt="aü", model="tiny", return_token_strs=True)
    names = ["<bos>", "a", "bytes:\\xc3", "bytes:\\xbc"]
    assert got == {"count": 4, "max_model_len": 2048, "tokens": [0, *ids], "token_strs": names}
    assert post("/tokenize", prompt="aü", add_special_tokens=False)["tokens"] == ids
    assert post("/tokenize", prompt="a" * 3000)["count"] == 3001
    assert post("/tokenize", content="")["tokens"] == []
    pieces = [{"id": x, "piece": y} for x, y in zip(ids, ["a", [0xC3], [0xBC]], strict=True)]
    assert post("/tokenize", content="aü", with_pieces=True)["tokens"] == pieces
    tokens = post("/tokenize", messages=QUESTION, tools=TOOLS)["tokens"]
    text = f"<bos>weathertime{SECRET}:"
    assert post("/detokenize", tokens=tokens) == {"prompt": text, "content": text}


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_has_openais_code(server, stream):
    for path, body in [
        (CHAT, {"messages": [{"role": "user", "content": "a" * 3000}]}),
        (TEXT, {"prompt": ["a", "a" * 3000]}),
        (TEXT, {"prompt": [5] * 2049}),
    ]:
        status, text = ask(server, body | {"stream": stream}, path)
        assert (status, json.loads(text)["error"]["code"]) == (400, "context_length_exceeded")


BAD = [
    (400, "not JSON", b"{" + SECRET.encode(), TEXT),
    (400, "nested", b"[" * 50_000, TEXT),
    (400, "JSON object", b"[]", CHAT),
    (400, "needs prompt", {"messages": QUESTION}, TEXT),
    (400, "prompt must be", {"prompt": QUESTION}, TEXT),
    (400, "messages must be", {"messages": SECRET}, CHAT),
    (400, "3,001 tokens, but max_len is 2,048", {"prompt": ["a", "a" * 3000]}, TEXT),
    (400, "is 9, over the limit of 8", {"prompt": ["a"] * 3, "n": 3}, TEXT),
    (400, "temperature", b'{"prompt": "a", "temperature": NaN}', TEXT),
    (400, "at most 20", {"prompt": "a", "logprobs": 21}, TEXT),
    (400, "chat_template=", {"messages": QUESTION, "chat_template": "{{ 1 }}"}, CHAT),
    (400, "needs tools", {"messages": QUESTION, "tool_choice": "required"}, CHAT),
    (400, "vocabulary", {"prompt": [999], "stream": True}, TEXT),
    (400, "vocabulary", {"tokens": [5, 999]}, "/detokenize"),
    (400, "just one of", {"prompt": "a", "content": "a"}, "/tokenize"),
    (413, "65,536 bytes", b" " * 70_000, "/tokenize"),
    (404, "ask for 'tiny'", {"prompt": "a", "model": "other", "n": "3"}, TEXT),
    (404, "no GET /docs", None, "/docs"),
    (404, "no GET", None, "/openapi.json"),
    (405, "no GET", None, CHAT),
    (413, "65,536 bytes", b" " * 70_000, TEXT),
    (413, "65,536 bytes", [b" " * 10_000] * 7, TEXT),  # In chunks, with no Content-Length.
]


def assert_refused(server, status, words, body, path):
    got, text = ask(server, body, path)
    error = json.loads(text)["error"]
    assert (got, set(error)) == (status, {"message", "type", "param", "code"})
    assert words in error["message"]


def test_200_mixed_requests_are_right_and_give_every_page_back(server, client, llm):
    rng = random.Random(0)
    prompts = [[rng.randrange(3, 128) for _ in range(rng.randrange(1, 60))] for _ in range(200)]
    wanted, compiles = llm.generate(prompts, greedy(8)), metric(server, "compiles_total")
    settings = {
        "model": "tiny",
        "temperature": 0,
        "max_tokens": 8,
        "extra_body": {"ignore_eos": True},
    }

    def run(index):
        kind, stream = index % 4, index // 4 % 2 == 0
        if kind == 0:
            assert_refused(server, *BAD[index // 4 % len(BAD)])
        elif kind == 1:
            with sent(server, LONG | {"stream": stream}) as connection:
                connection.getresponse().readline() if stream else time.sleep(index / 5000)
        else:
            got = client.completions.create(prompt=prompts[index], stream=stream, **settings)
            text = "".join(x.choices[0].text for x in (got if stream else [got]))
            assert text == wanted[index].outputs[0].text

    before = metric(server, "generated_tokens_total")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run, range(200)))
    assert_idle(server)
    assert metric(server, "generated_tokens_total") - before < 50 * 200  # Of 50 * 2,000.
    assert metric(server, "compiles_total") == compiles
    assert metric(server, "time_between_tokens_seconds_count") >= 700


def test_the_key_guards_all_but_health(server, client):
    for path in ("/v1/models", "/metrics", "/tokenize", "/nowhere", "/health/"):
        assert ask(server, path=path, key=KEY[:-1])[0] == 401
    assert ask(server, {"prompt": "a"}, key="")[0] == 401
    assert ask(server, path="/health", key="")[0] == 200
    assert [x.id for x in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


def test_a_full_queue_refuses(server):
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(sent(server, LONG))
        server.wait(lambda: metric(server, "requests_under_way") == 12, seconds=10)
        assert_refused(server, 429, "12 requests", {"prompt": "a"}, TEXT)
        assert_refused(server, 429, "12 requests", {"prompt": "a"}, "/tokenize")
    assert_idle(server)


def test_a_reader_that_stalls_is_cut_off_and_delays_nobody(server):
    with sent(server, LONG | {"stream": True, "n": 3, "logprobs": 20}) as stalled:
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
        response = stalled.getresponse()
        assert ask(server, {"prompt": "a"})[0] == 200
        server.wait(lambda: metric(server, "sequences_running") == 0, seconds=60)
        assert_idle(server)
        assert "over 500 tokens behind" in response.read().decode().splitlines()[-2]


def test_many_prompts_in_one_request_hold_nobody_back(server):
    before = metric(server, "generated_tokens_total")
    with sent(server, LONG | {"prompt": list("abcdefgh")}):
        server.wait(lambda: metric(server, "sequences_waiting"))
        assert ask(server, {"prompt": "a", "max_tokens": 1})[0] == 200
        assert metric(server, "generated_tokens_total") - before < 4 * LONG["max_tokens"]
    assert_idle(server)


def test_each_key_has_its_own_cache_and_sigterm_ends_what_it_can(folder):
    def cached(key=KEY, path=TEXT, **fields):
        text = "a" * 40
        body = (
            {"prompt": text} if path == TEXT else {"messages": [{"role": "user", "content": text}]}
        )
        usage = json.loads(ask(server, body | {"max_tokens": 1} | fields, path, key)[1])["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    flags = ["--model", folder, "--num-pages", 512, "--shutdown-timeout", 6, *checkpoint.FLAGS]
    with started(*flags, "--api-key", KEY, "--api-key", "other") as server:
        server.wait_until_ready()
        assert cached() == 0 < cached() == metric(server, "prefix_hit_tokens_total")
        assert metric(server, "prompt_tokens_total", key="other") == 0
        for who in ({"key": "other"}, {"user": "u", "path": CHAT}, {"cache_salt": "u"}):
            assert cached(**who) == 0 < cached(**who)
        with sent(server, LONG | {"max_tokens": 300, "stream": True}) as short:
            first = short.getresponse()
            with sent(server, LONG | {"n": 256}) as endless:
                server.wait(lambda: metric(server, "sequences_waiting"))
                server.process.send_signal(signal.SIGTERM)
                assert first.read().endswith(b"data: [DONE]\n\n")
                assert endless.getresponse().status == 503
        assert server.process.wait(10) == 0
