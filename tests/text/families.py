"""A template, a tokenizer of bytes and a reply for each family's way of calling tools."""

import functools
import json
from pathlib import Path

from jaxpaged.text.messages import ChatOptions
from jaxpaged.text.tokenizer import Tokenizer, render
from tests.text.test_text import SPECIAL, byte_level

DATA = Path(__file__).parents[1] / "data"
GOLDEN = json.loads((DATA / "conversations.json").read_text())
TOOLS = GOLDEN["cases"]["tools"]["tools"]
QUESTION = GOLDEN["cases"]["plain"]["messages"]
ARGUMENTS = {"city": 'Zü "}]\\ </tool_call>[TOOL_CALLS]<tool_call|>', "days": [1, {"a": True}]}
_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALLS = {
    "qwen": f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>',
    "gemma4": f'<|tool_call>call:weather{{city:<|"|>{ARGUMENTS["city"]}<|"|>,days:[1,{{a:true}}]}}'
    "<tool_call|>",
    "llama3": f'{{"name": "weather", "parameters": {_JSON}}}',
    "mistral": f'[TOOL_CALLS][{{"name": "weather", "arguments": {_JSON}, "id": "abc123XYZ"}}]',
}
THOUGHTS = {"qwen": "<think>\nHm.\n</think>\n\n", "gemma4": "<|channel>thought\nHm.\n<channel|>"}


def prompt(source, messages, tools=None, continues=False, **variables):
    """The ``Chat`` that a template makes of the messages."""
    options = ChatOptions.of(tools, variables, continues)
    return render(with_template(source), messages, options)


@functools.cache
def with_template(source):
    return Tokenizer(byte_level(), SPECIAL, source)


def template(family):
    return (DATA / f"templates/{family}.jinja").read_text()


def tokenizer_of(family):
    return with_template(template(family))
