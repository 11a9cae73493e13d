"""Runs the local tasks on any of the harness's models. It imports neither JAX nor PyTorch."""

import itertools
import json
import shutil
import string
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
TASKS = Path(__file__).parent / "tasks"
GOLDEN = DATA / "lm-eval.json"
WINDOW = 96
VARIABLES = {"enable_thinking": False}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}a:{{ '' if enable_thinking is false else '...' }}"
    "{% endif %}"
)
RUNS = {
    "plain": {"tasks": [f"local_{x}" for x in ("choices", "pairs", "rolling", "replies")]},
    "chat": {
        "tasks": ["local_choices", "local_answers"],
        "apply_chat_template": True,
        "system_instruction": "Say.",
    },
}


def write_checkpoint(folder):
    """The tiny Llama, with a tokenizer that has a BOS, single characters and some pairs."""
    special, characters = ["<bos>", "<eos>"], [*string.printable[:95], "\n"]
    merges = [*itertools.product(" etaoinshrdlu", repeat=2)][1 : 255 - len(characters)]
    pieces = [*special, *characters, *map("".join, merges)]
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bos = {"SpecialToken": {"id": "<bos>", "type_id": 0}}
    first, second = ({"Sequence": {"id": x, "type_id": 0}} for x in "AB")
    files = {
        "config": json.loads((DATA / "llama/config.json").read_text())
        | {"bos_token_id": 0, "eos_token_id": 1},
        "tokenizer": {
            "version": "1.0",
            "added_tokens": [
                {"id": index, "content": x, "special": True, **exact}
                for index, x in enumerate(special)
            ],
            "model": {
                "type": "BPE",
                "vocab": {x: i for i, x in enumerate(pieces)},
                "merges": merges,
            },
            "decoder": {"type": "Fuse"},
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [bos, first],
                "pair": [bos, first, second],
                "special_tokens": {"<bos>": {"id": "<bos>", "ids": [0], "tokens": ["<bos>"]}},
            },
        },
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<bos>",
            "eos_token": "<eos>",
            "chat_template": TEMPLATE,
        },
    }
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    shutil.copy(DATA / "llama/model.safetensors", folder)
    return folder


def evaluate(model, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=TASKS, include_defaults=False)
    return simple_evaluate(model=model, task_manager=manager, bootstrap_iters=0, **options)


def answers(results):
    """By task, each request's first argument and its answer, as JSON would hold them."""
    by_task = {
        task: [
            [arguments[0], answer]
            for sample in samples
            for arguments, [answer] in zip(sample["arguments"], sample["resps"], strict=True)
        ]
        for task, samples in results["samples"].items()
    }
    return json.loads(json.dumps(by_task))
