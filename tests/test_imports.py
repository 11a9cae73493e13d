"""The package imports its names when they are used, and still knows where they once lived."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxpaged as jp

PICKLED = Path(__file__).parent / "data/first-release-objects.pickle"

FIRST_USE = """
import gc, sys
import jaxpaged as jp
assert "LLM" in dir(jp) and not {"jax", "numpy"} & set(sys.modules)

import jax

names = {}
jax.jit(lambda: exec("from jaxpaged import *", names))()
assert names["LLM"] is jp.LLM and set(names) == {"__builtins__", *jp.__all__}
gc.collect()
# An array that some module made as it was imported would now be a dead tracer.
assert not [x for x in gc.get_objects() if issubclass(type(x), jax.core.Tracer)]
"""


def test_names_load_at_first_use_even_under_jit():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True)


def test_unknown_names_and_modules_are_errors():
    with pytest.raises(AttributeError, match="Missing"):
        jp.Missing  # noqa: B018
    with pytest.raises(ModuleNotFoundError):
        import jaxpaged.missing  # noqa: F401


def objects():
    completion = jp.CompletionOutput("hi", [5, 6], [-0.5, -1.0], "stop")
    layer = jp.LayerSpec(4, 2, 8, window=16, rope=jp.Rope((1.0, 0.1)))
    return [
        jp.SamplingParams(max_tokens=7, top_k=3, seed=1, stop="x", stop_token_ids=[4]),
        jp.RequestOutput([1, 2], 0, [completion]),
        jp.KeepAll(),
        jp.KeepWindow(rewind=3),
        jp.SinkWindow(4, 32),
        jp.TopPages(6, "attention"),
        jp.KVSpec((layer,), 256, 512),
        jp.Status.NOT_RESIDENT,
    ]


def test_what_the_first_release_pickled_still_loads():
    values, errors, batch, tokenizer = pickle.loads(PICKLED.read_bytes())
    assert values == objects()
    assert repr(values) == repr(objects())  # It reads the fields that were added since.
    assert list(map(repr, errors)) == ["OutOfPages('full')", "CheckpointError('cut')"]
    assert list(map(type, errors)) == [jp.OutOfPages, jp.CheckpointError]
    assert type(batch) is jp.Batch
    np.testing.assert_array_equal(batch.tokens, [5, 6, 7])
    assert tokenizer.encode("b") == [1]
