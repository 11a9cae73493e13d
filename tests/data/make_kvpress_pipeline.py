"""Writes kvpress-pipeline.json: python -m tests.data.make_kvpress_pipeline KVPRESS_PYTHON"""

import json
import subprocess
import sys

from jaxpaged.io.hf.files import Files
from jaxpaged.io.hf.text import read_text_assets
from jaxpaged.sweeps.tasks import TaskRows, generated
from tests.support import DATA, SMOLLM

# These tasks have no prose, which differs between versions of Python.
ROWS = {"task": "niah_single_1,niah_multikey_2,niah_multikey_3,vt,cwe,fwe", "length": 1024}
ROWS |= {"count": 7}
VARIANTS = [
    ("TopTokens(keep, SnapKV())", 0.5),
    ("TopTokens(keep, KeyDiff())", 0.25),
    ("TopTokens(keep, ExpectedAttention())", 0.5),
]

rows = list(generated(TaskRows(read_text_assets(Files(SMOLLM)).tokenizer, **ROWS)))
job = {"rows": [row.fields() for row in rows], "variants": VARIANTS}
command = [sys.argv[1], "-m", "experiments.benchmarks.kvpress_pipeline"]
peer = json.loads(
    subprocess.check_output(command, input=json.dumps(job), text=True).splitlines()[-1]
)
predictions = dict(zip((row.digest() for row in rows), peer["predictions"], strict=True))
stored = {"about": peer["about"], "rows": ROWS, "variants": VARIANTS, "predictions": predictions}
(DATA / "kvpress-pipeline.json").write_text(json.dumps(stored, indent=1) + "\n")
