"""Writes conversations.json: what transformers makes of templates/, and of Llama's spaces.

Run it from the repository's root, with a Python that has transformers.
"""

import json
import tempfile
from pathlib import Path

import transformers

DATA = Path(__file__).parent
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
QUESTION = {"role": "user", "content": "Is it warm in <Zürich>?"}
FUNCTION = {"name": "weather", "arguments": {"city": "Zürich", "days": [1, 2]}}
CALL = {
    "role": "assistant",
    "content": "",
    "reasoning_content": "I should look.",
    "tool_calls": [{"id": "abc123XYZ", "type": "function", "function": FUNCTION}],
}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "abc123XYZ", "content": "21"}
STARTED = {"role": "assistant", "content": "It is "}
CASES = {
    "plain": {"messages": [QUESTION]},
    "tools": {"messages": [QUESTION], "tools": TOOLS},
    "thinking": {"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": True}},
    "no thinking": {
        "messages": [QUESTION],
        "chat_template_kwargs": {"enable_thinking": False, "date_string": "2 June"},
    },
    "result": {"messages": [QUESTION, CALL, RESULT], "tools": TOOLS},
    "next question": {"messages": [QUESTION, CALL, RESULT, STARTED, QUESTION], "tools": TOOLS},
    "continued": {"messages": [QUESTION, STARTED], "continue_final_message": True},
}
TEXTS = ["a", " a", "<s>a", "a</s>a a", "a</s> a"]
CONFIGS = [{"legacy": False}, {"legacy": True}, {}, {"legacy": False, "add_prefix_space": False}]


def llama_definition():
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "▁a"]
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    normalizers = [{"type": "Prepend", "prepend": "▁"}, spaces]
    vocab = {token: index for index, token in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocab[x], "content": x, "special": True, **flags} for x in tokens[:3]
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"type": "BPE", "vocab": vocab, "merges": [["▁", "a"]]},
    }


def load(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps(llama_definition()))
        Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
        return transformers.AutoTokenizer.from_pretrained(folder)


def rendered(family, messages, chat_template_kwargs=None, **options):
    return TOKENIZER.apply_chat_template(
        messages,
        chat_template=(DATA / f"templates/{family}.jinja").read_text(),
        tokenize=False,
        add_generation_prompt="continue_final_message" not in options,
        **options | (chat_template_kwargs or {}),
    )


def spaces(config):
    tokenizer = load(config := config | {"tokenizer_class": "LlamaTokenizer"})
    ids = {text: tokenizer.encode(text, add_special_tokens=False) for text in TEXTS}
    return {"config": config, "ids": ids}


TOKENIZER = load({"tokenizer_class": "LlamaTokenizer"})
TOKENIZER.bos_token, TOKENIZER.eos_token = "<bos>", "<eos>"
families = sorted(path.stem for path in DATA.glob("templates/*.jinja"))
golden = {
    "cases": CASES,
    "texts": {x: {name: rendered(x, **case) for name, case in CASES.items()} for x in families},
    "llama_definition": llama_definition(),
    "spaces": [spaces(config) for config in CONFIGS],
}
(DATA / "conversations.json").write_text(json.dumps(golden, ensure_ascii=False, indent=1) + "\n")
