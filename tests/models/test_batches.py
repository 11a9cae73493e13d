"""A row's result does not depend on the rows beside it."""

import pytest

from tests.support import assert_logits, golden, ids, paged, tiny


@pytest.mark.slow
def test_a_qwen3_batch_of_unequal_prompts_equals_its_rows_run_alone():
    model, reference = tiny("qwen3"), golden("qwen3")
    prompts = [ids(0, 1), reference["tokens"][:37].tolist(), ids(1, 16), ids(2, 7)]
    together = paged(model, num_pages=16)
    prefills, _ = together.step(dict(enumerate(prompts)))
    decodes, _ = together.step({slot: [5] for slot in range(len(prompts))})
    assert_logits(prefills[1], reference["logits"][:37])
    for prompt, prefill, decode in zip(prompts, prefills, decodes, strict=True):
        alone = paged(model, num_pages=16)
        assert_logits(prefill, alone.feed(0, prompt))
        assert_logits(decode, alone.feed(0, [5]))
