"""Writes lm-eval.json: the local tasks' answers from the harness's own transformers backend.

From the repository's root, with lm-eval[hf]: python -m tests.data.make_lm_eval
"""

import json
import tempfile
from pathlib import Path

from lm_eval.models.huggingface import HFLM

from tests.lm_eval import local

with tempfile.TemporaryDirectory() as folder:
    model = HFLM(
        str(local.write_checkpoint(Path(folder))),
        device="cpu",
        dtype="float32",
        attn_implementation="eager",
        max_length=local.WINDOW,
        chat_template_args=dict(local.VARIABLES),
    )
    model.get_model_info = dict  # It would ask the hub about the folder.
    runs = {name: local.answers(local.evaluate(model, **x)) for name, x in local.RUNS.items()}
local.GOLDEN.write_text(json.dumps(runs) + "\n")
