"""A tiny byte-level model, with tokens that a bias can turn into reasoning and a call."""

import json

from tests.support import with_letters
from tests.text.test_text import EOS, SPECIAL, definition

_SHIFTED = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTES = [chr(0x100 + _SHIFTED.index(x) if x in _SHIFTED else x) for x in range(0xF4)]
_SCRIPT = [
    "<think>Hm.</think>",
    '<tool_call>{"name":"weather","arguments":{"city":"Bern"}}</tool_call>',
]
THINK, CALL = 2 + len(_BYTES), 3 + len(_BYTES)  # Before them, token i + 2 is byte i.
_TEMPLATE = (
    "{# <think> </think> <tool_call> </tool_call> #}{{ bos_token }}"
    "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{{ c.function.arguments.city }}{% endfor %}"
    "{% endfor %}:"
)
FLAGS = ["--served-model-name", "tiny", "--max-seqs", 4, "--chunk-size", 32, "--max-len", 2048]
THINKS_AND_CALLS = {
    "logit_bias": {THINK: 90, CALL: 70, EOS: 100},
    "repetition_penalty": 3,
    "min_tokens": 2,
    "temperature": 0,
}
_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def tokenizer_json():
    return definition([*_BYTES, *_SCRIPT], pre_tokenizer=_LEVEL, decoder=_LEVEL)


def write(folder):
    with_letters(folder, tokenizer_json(), "llama")
    (folder / "tokenizer_config.json").write_text(
        json.dumps(SPECIAL | {"chat_template": _TEMPLATE})
    )
    defaults = {"eos_token_id": EOS, "do_sample": True, "temperature": 0.7, "top_k": 20}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder
