"""Stops and constraints act on what follows the reasoning. The model is a script."""

import functools
import json
import random
import re

import numpy as np
import pytest

from jaxpaged import SamplingParams as P
from jaxpaged.api.output_processor import OutputProcessor
from jaxpaged.engine.history import History
from jaxpaged.engine.request import Request, Update
from jaxpaged.sampling.grammar import GrammarCompiler, allowed_tokens
from jaxpaged.sampling.state import Token
from jaxpaged.text import harmony
from jaxpaged.text.messages import ChatOptions
from jaxpaged.text.tokenizer import Tokenizer, read_rendered, render
from tests.sampling.helpers import TOKENIZER, VOCAB, generate, new_sample, random_logits
from tests.text.families import QUESTION, prompt, with_template
from tests.text.test_text import BOS, EOS, SPECIAL

FORMATS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")]
MARKERS = ["<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"]
MARKERS += ["<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>", "[TOOL_CALLS]"]
MARKERS += ["<|python_tag|>", "<|tool_call_start|>", "<|tool_call_end|>", *harmony.TOKENS]
MARKERS += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
every_format = pytest.mark.parametrize(("opener", "closer"), FORMATS)
every_spelling = pytest.mark.parametrize("spelling", ["letters", "tokens", "special tokens"])


@functools.cache
def model(spelling, source):
    definition = json.loads(TOKENIZER)
    vocab, added = definition["model"]["vocab"], definition["added_tokens"]
    # A format may be chosen by its tokens, so only a model with GLM's template has its token.
    markers = [x for x in MARKERS if x != "<arg_key>" or x in source]
    for piece in ["\n\n", ">\n", ">x", "]x", *markers * (spelling != "letters")]:
        vocab[piece] = len(vocab)
        if spelling == "special tokens" and piece in MARKERS:
            added.append(added[0] | {"id": vocab[piece], "content": piece})
    tokenizer = Tokenizer(json.dumps(definition), SPECIAL, source)
    pieces = {tokenizer.decode([x], skip_special_tokens=False): x for x in vocab.values()}
    return tokenizer, GrammarCompiler(tokenizer.definition, VOCAB, [EOS]), pieces


class Run:
    """A request for replies to a question, after which the template writes ``begun``."""

    def __init__(self, opener, spelling, begun="", continued=None, tools=None, **options):
        source = (
            f"{{# {opener} #}}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}{begun}"
        )
        source = "{{ '' if not tools else tools | length }}" + source
        self.tokenizer, grammars, self.ids = model(spelling, source)
        stop_ids = [self.ids[x] for x in options.pop("stop_at", ())]
        params = P(**{"max_tokens": 90, "stop_token_ids": stop_ids} | options)
        own = {"end_tokens": (EOS, *stop_ids), "grammars": grammars}
        self.samples = [new_sample(params, index=x, **own) for x in range(params.n)]
        request = Request(token_ids=[4, 5, 6], history=History(), samples=self.samples)
        request.num_cached_tokens = 0
        last = [{"role": "assistant", "content": continued}] if continued else []
        chat = render(self.tokenizer, [*QUESTION, *last], ChatOptions(tools, continues=bool(last)))
        self.collector = OutputProcessor(request, self.tokenizer, chat)

    def encode(self, text):
        longest_first = sorted(filter(None, self.ids), key=len, reverse=True)
        return [self.ids[x] for x in re.findall("|".join(map(re.escape, longest_first)), text)]

    def record(self, index, token):
        update = Update(self.collector.request)
        update.tokens[index] = Token(token, 0.0, None)
        if self.collector.record(update):
            self.samples[index].finish_reason = "stop"

    def say(self, text, likeliest=None):
        """Each token of the text that is allowed, and then the end. Returns the reply.

        Each is the model's likeliest, unless ``likeliest`` is that in the first one's place.
        """
        [sample], streamed = self.samples, ""
        for token in [*self.encode(text), EOS]:
            if sample.finish_reason:
                break
            if sample.matcher:
                words = allowed_tokens(
                    {0: sample.matcher}, 1, {0: token if likeliest is None else likeliest}
                )[0]
                likeliest = None
                if not words[token // 32] >> token % 32 & 1:
                    continue
            sample.append(token)
            self.record(0, token)
            streamed += self.collector.take().outputs[0].text
        [reply] = self.collector.whole().outputs
        assert streamed == reply.text or not reply.finish_reason
        return reply


def parts(reply):
    return reply.message.get("reasoning"), reply.message["content"], reply.finish_reason


@every_format
@every_spelling
@pytest.mark.parametrize("stop", [{"stop": ["\n\n", ">", "["]}, {"stop_at": ["\n\n", ">"]}])
def test_stops_wait_for_the_answer(opener, closer, spelling, stop):
    rest, expected = f"a\n\nb{closer}\n\nSeven.\n\nMore", ("a\n\nb", "Seven.", "stop")
    assert parts(Run(opener, spelling, **stop).say(opener + rest)) == expected
    assert parts(Run(opener, spelling, **stop).say(f"\n{opener}{rest}")) == expected
    assert parts(Run(opener, spelling, opener + "\n", **stop).say(rest)) == expected
    assert parts(Run(opener, spelling, continued=opener + "So", **stop).say(rest)) == expected
    for begun in ("", opener + closer):
        assert parts(Run(opener, spelling, begun, **stop).say("a\n\nb")) == (None, "a", "stop")
        assert parts(Run(opener, spelling, begun, **stop).say("\n\nb")) == (None, "", "stop")


@every_format
@every_spelling
def test_a_stop_at_a_marker_or_a_special_token_acts_anywhere(opener, closer, spelling):
    stops = [{"stop": [closer, "a"]}, *[{"stop_at": [closer]}] * (spelling != "letters")]
    for stop in stops:
        assert parts(Run(opener, spelling, **stop).say(f"{opener}a{closer}b")) == ("a", "", "stop")
    for stop in ({"stop": "<bos>"}, {"stop_at": ["<bos>"]}):
        reply = Run(opener, spelling, **stop).say(f"{opener}a<bos>b")
        assert (*parts(reply), reply.token_ids[-1]) == ("a", "", "stop", BOS)


@every_format
@every_spelling
def test_a_stop_that_never_matches_changes_nothing(opener, closer, spelling):
    rng, words = random.Random(0), [opener, closer, opener[:3], closer[:-1], "<bos>", *"\n a<"]
    for _ in range(10):
        text = "".join(rng.choices(words, k=rng.randrange(8)))
        assert Run(opener, spelling, stop="a!").say(text) == Run(opener, spelling).say(text)


def test_stops_pass_over_reasoning_in_the_middle_of_an_answer():
    reply = Run("<|channel>", "special tokens", stop=".").say("a<|channel>thought b.<channel|> c.d")
    assert parts(reply) == ("b.", "a c", "stop")


@every_format
@every_spelling
@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"json_schema": {"type": "array"}}, '["</th", "ink>"]'),
        ({"regex": "[0-9]+", "stop_at": ["\n\n", "."]}, "42"),
        ({"choices": [" yes\n", "no"]}, " yes\n"),
        ({"choices": ["<a", "[a"]}, "<a"),
    ],
)
def test_a_constraint_holds_only_the_answer(opener, closer, spelling, constraint, answer):
    def said(text, begun="", **options):
        return Run(opener, spelling, begun, **constraint, **options).say(text)

    # Neither the end token nor the "!" is allowed where it stands.
    rest, expected = f"So.<eos>\n\nb{closer}\n\n!{answer}", ("So.\n\nb", answer, "stop")
    assert parts(said(rest, opener)) == parts(said(rest, continued=opener + "Hm")) == expected
    assert parts(said(opener + rest)) == expected
    for reply in (said(answer), said("!" + answer, opener + closer), said(answer, continued="a")):
        assert (reply.text, *parts(reply)) == (answer, None, answer, "stop")
    assert parts(said("vwxyz", opener, max_tokens=3)) == ("vwx", "", "length")


TOOLS = [{"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}}}]
BARE = '{"name": "f", "arguments": {"a": 1}}'
XML = "<tool_call><function=f><parameter=a>1</parameter></function></tool_call>"
GEMMA = "<|tool_call>call:f{a:1}<tool_call|>"
OBJECT = {"json_schema": {"type": "object"}}
CLOSED = {"json_schema": {"properties": {"v": {}}, "additionalProperties": False, "type": "object"}}


def called(reply):
    calls = [x["function"] for x in reply.message.get("tool_calls", ())]
    is_right = calls == [{"name": "f", "arguments": '{"a": 1}'}]
    return is_right and (reply.message["content"], reply.finish_reason) == ("", "stop")


@every_spelling
@pytest.mark.parametrize(
    ("sign", "call"),
    [
        ("<tool_call>", f"<tool_call>\n{BARE}\n</tool_call>"),
        ("<tool_call>", BARE),
        ("<parameter=", XML),
        ("<|tool_call>", GEMMA),
        ("[TOOL_CALLS]", f"[TOOL_CALLS][{BARE}]"),
        ("[TOOL_CALLS]", '[TOOL_CALLS]f[ARGS]{"a": 1}'),
        ("<|python_tag|>", "<|python_tag|>" + BARE),
        ("<|python_tag|>", '{"type":"function","name":"f","parameters":{"a":1}}'),
    ],
)
def test_a_constrained_reply_either_calls_or_conforms(sign, call, spelling):
    def said(text, **options):
        return Run(f"<think> {sign}", spelling, tools=TOOLS, **options).say(text)

    for constraint, answer in [
        (OBJECT, '{"name": "f", "b": "{<think"}'),
        (CLOSED, '{"v": 1}'),
        ({"regex": r"[<\[{]x"}, "{x"),
        ({"choices": ["<a", "[1]"]}, "[1]"),
    ]:
        for thought in ("", "<think>a</think>\n\n"):
            assert called(said(thought + call, **constraint))
            reply = said(thought + answer, **constraint)
            assert parts(reply)[1:] == (answer, "stop") and "tool_calls" not in reply.message
    assert said(call.replace("1", "\n", 1)[:-3], **CLOSED).finish_reason is None  # It cannot end.
    assert "tool_calls" not in said(call, parse_tool_calls=False, **OBJECT).message


@pytest.mark.parametrize("constraint", [{}, CLOSED])
@pytest.mark.parametrize(
    ("signs", "opener", "call"),
    [("<think> <parameter=", "<think>", XML), ("<|channel> <|tool_call>", FORMATS[2][0], GEMMA)],
)
def test_some_calls_end_the_reasoning(signs, opener, call, constraint):
    reply = Run(signs, "letters", opener, tools=TOOLS, **constraint).say("So. " + call)
    assert called(reply) and reply.message["reasoning"] == "So."


def test_json_is_no_call_if_the_schema_describes_it_or_only_the_grammar_began_it():
    schema = {"properties": {"name": {}, "arguments": {}}}
    reply = Run("<|python_tag|>", "letters", tools=TOOLS, json_schema=schema).say(BARE)
    assert parts(reply) == (None, BARE, "stop")
    run = Run("<|python_tag|>", "letters", tools=TOOLS, **CLOSED)
    assert run.say('{"nv": 1}', likeliest=run.ids["T"]).message["content"] == '{"v": 1}'


def test_a_token_that_would_run_past_the_closer_is_forbidden():
    reply = Run("<think>", "letters", "<think>", regex="[0-9]").say("a>x</think>x>\n7")
    assert parts(reply) == ("a>x", "7", "stop")


def test_reasoning_that_the_prompt_has_closed_stays_closed_under_a_constraint():
    reply = Run("<think>", "tokens", "<think></think>", regex="[0-9]").say("<think>a7")
    assert reply.text == "7"


def test_a_constraint_that_spells_a_marker_describes_the_whole_reply():
    text = "[THINK]a[/THINK]7"
    reply = Run("[THINK]", "letters", regex=r"\[THINK\]a\[/THINK\][0-9]").say(text)
    assert parts(reply) == (None, text, "stop")


@pytest.mark.parametrize("spelling", ["letters", "special tokens"])
def test_sampled_replies_reason_only_if_the_model_most_wants_to(spelling):
    run = Run("<think>", spelling, regex="[0-9]{2}", n=8)
    script = run.encode("<think>a</think>")

    def logits_at(step):
        logits = random_logits(step)
        logits[4:, run.ids["!"]] = 99  # These rows want what is forbidden, and only then to reason.
        logits[:, script[step : step + 1]] = 50
        return logits

    for index, sample in enumerate(run.samples):
        append = sample.append
        sample.append = lambda x, index=index, append=append: (append(x), run.record(index, x))
    generate(run.samples, logits_at)
    replies = run.collector.whole().outputs
    assert [x.message.get("reasoning") for x in replies] == ["a"] * 4 + [None] * 4
    assert all(re.fullmatch("[0-9]{2}", x.message["content"]) for x in replies)
    assert np.all([x.text == x.message["content"] for x in replies[4:]])


@pytest.mark.parametrize(
    ("begun", "ending"),
    [
        ("", ""),
        ("<think>\n", "\n</think>\n\n"),
        ("<think>Well,", "\n</think>\n\n"),
        ("<think></think>", ""),
    ],
)
def test_a_rendered_text_shows_whether_its_reasoning_is_open(begun, ending):
    source = (
        "{# </think> #}{{ messages[0].content }}{{ '<model>' ~ begun if add_generation_prompt }}"
    )
    chat = prompt(source, [{"role": "user", "content": "Is <think> a tag?"}], begun=begun)
    read = read_rendered(with_template(source), chat.text, ChatOptions(variables={"begun": begun}))
    assert read == chat
    assert (read.is_reasoning, read.reasoning_ending) == (bool(ending), ending)
