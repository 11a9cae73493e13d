"""Contexts that the second release saved in fp8, which had no scales."""

import numpy as np
import pytest

from jaxpaged.io.saved import archive
from tests.support import DATA, engine, tiny

pytestmark = pytest.mark.slow
SAVED = DATA / "context-v2-fp8"
READ = np.load(SAVED / "read.npz")


def fp8_engine(**options):
    return engine(tiny("llama"), kv_dtype="float8_e4m3fn", num_pages=16, max_seqs=1, **options)


@pytest.mark.parametrize("name", ["plain", "compressed"])
def test_it_opens_with_the_numbers_that_it_had_and_saves_again(name, tmp_path):
    llm = fp8_engine()
    llm.restore(SAVED / name).save(tmp_path)
    for folder in SAVED / name, tmp_path:
        context = llm.restore(folder)
        np.testing.assert_array_equal(context.read(1).keys, READ[f"{name}_keys"])
        np.testing.assert_array_equal(context.read(1).values, READ[f"{name}_values"])
        np.testing.assert_allclose(context.logits, READ[f"{name}_logits"], atol=1e-4)
    assert llm.stats().prefill_tokens == 0


def test_one_in_which_a_number_was_clipped_is_computed_again(tmp_path):
    old = archive.open_archive(SAVED / "plain", "context")
    arrays = old.arrays(2**20)
    arrays["values_1"][0, 0, 3, 5] = -448
    archive.write_archive(tmp_path, "context", old.contents, arrays, None)
    llm = fp8_engine()
    assert abs(llm.restore(tmp_path).read(1).values).max() < 100
    assert llm.stats().prefill_tokens == 30
