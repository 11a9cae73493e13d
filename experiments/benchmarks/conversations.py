"""Time and memory for a conversation and a streamed reply, at a usual size and ten times that.

No model runs: the reply's tokens are given. Memory is the peak of Python's own allocations.
"""

import argparse
import functools
import json
import timeit
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from experiments.timing import MODEL
from jaxpaged.io.hf.files import Files
from jaxpaged.io.hf.text import read_tokenizer
from jaxpaged.text.detokenizer import Detokenizer
from jaxpaged.text.messages import ChatOptions, Json
from jaxpaged.text.tokenizer import Tokenizer, count_past, render

TEMPLATE = Path(__file__).parents[2] / "tests/data/templates/qwen.jinja"
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}]
SENTENCE = "The quick brown fox jumps over the lazy dog. "  # 10 tokens


def conversation(count: int) -> list[Json]:
    function = {"name": "write", "arguments": json.dumps({"text": SENTENCE})}
    turn: list[Json] = [
        {"role": "user", "content": [{"type": "text", "text": SENTENCE * 5}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": function}]},
        {"role": "tool", "content": SENTENCE * 5},
        {"role": "assistant", "content": SENTENCE * 5, "reasoning": SENTENCE},
    ]
    return turn * (count // len(turn))


def reply(tokenizer: Tokenizer, count: int) -> list[int]:
    """A third each of reasoning, content and one call."""
    words = SENTENCE * (count // 30)
    call = json.dumps({"name": "write", "arguments": {"text": words}})
    return tokenizer.encode(f"<think>{words}</think>{words}<tool_call>{call}</tool_call>")


def stream(tokenizer: Tokenizer, ids: list[int]) -> None:
    parser = render(tokenizer, conversation(4), ChatOptions.of(TOOLS, None, False)).parser(0)
    detokenizer = Detokenizer(tokenizer.stream(), ["never said"], parser.push)
    for token in ids:
        detokenizer.push(token)
        detokenizer.take()
        parser.take()
    detokenizer.close()
    parser.close()
    assert len(parser.whole()["tool_calls"]) == 1


def measure(name: str, work: Callable[[], object]) -> None:
    seconds = min(timeit.repeat(work, number=1, repeat=3))
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"{name:<52}{seconds * 1e3:>8.1f} ms{peak / 2**20:>8.2f} MiB")


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--model", default=MODEL, help="whose tokenizer to use")
    own = read_tokenizer(Files(arguments.parse_args().model))
    assert own is not None
    tokenizer = Tokenizer(own.definition, own.special_tokens, TEMPLATE.read_text())
    for count in (200, 2_000):
        work = functools.partial(tokenizer.encode_chat, conversation(count), tools=TOOLS)
        measure(f"a conversation of {count:,} messages", work)
    for count in (3_000, 30_000):
        ids = reply(tokenizer, count)
        measure(
            f"a streamed reply of {len(ids):,} tokens", functools.partial(stream, tokenizer, ids)
        )
    huge = SENTENCE * (2**24 // len(SENTENCE))
    for limit in (8_192, 131_072):
        name = f"refusing 2^24 characters at a max_len of {limit:,}"
        measure(name, functools.partial(count_past, tokenizer, huge, limit))


if __name__ == "__main__":
    main()
