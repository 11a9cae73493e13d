"""SmolLM2's replies beside those of kvpress's own pipeline, from text to text."""

import contextlib
import json

import pytest

import jaxpaged as jp
from tests.support import DATA, SMOLLM

PEER = json.loads((DATA / "kvpress-pipeline.json").read_text())


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    "part", [{"task": "vt", "count": 1}, pytest.param({}, marks=pytest.mark.long)], ids=["1", "42"]
)
def test_nearly_all_predictions_are_those_of_kvpress(part):
    methods = [method.replace("keep", str(keep)) for method, keep in PEER["variants"]]
    with contextlib.closing(jp.LLM(SMOLLM, max_seqs=4, num_pages=512, max_len=1024)) as llm:
        lines = jp.sweep(llm, methods, 1, jp.TaskRows(llm.tokenizer, **PEER["rows"] | part)).lines
    for index, method in enumerate(methods):
        own = [x for x in lines if x["method"] == method]
        same = sum(x["prediction"] == PEER["predictions"][x["row_digest"]][index] for x in own)
        print(f"{method}: {same} of {len(own)}")
        assert same >= 0.95 * len(own) > 0
