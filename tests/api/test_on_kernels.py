"""The engine on the Pallas kernels: interpreted on a CPU, and compiled on a card."""

import dataclasses

import numpy as np
import pytest

import jaxpaged as jp
from tests.kernels.backends import KERNELS
from tests.models.helpers import config_of
from tests.support import assert_no_page_lost, engine, ids


@pytest.mark.slow
def test_forks_and_restores_equal_fresh_runs_bit_for_bit(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = jp.init_model(config_of("mistral", sliding_window=8, head_dim=64, **sizes))
    options = {"deterministic": True, "prefix_cache": False, "max_seqs": 2, "num_pages": 8}
    llm = engine(model, backend=KERNELS, dtype="bfloat16", max_len=64, **options)
    prompt, two = ids(0, 30), jp.SamplingParams(n=2, seed=0, max_tokens=4, ignore_eos=True)
    second = dataclasses.replace(two, n=1, first_sample=1)

    with llm.context(prompt) as root:
        forks = llm.generate(root, two)[0].outputs
        root.save(tmp_path)
        with engine(model).context(prompt) as exact:
            assert np.abs(root.logits - exact.logits).mean() < 0.05 * exact.logits.std()
            assert root.logits.argmax() == exact.logits.argmax()
    assert forks[0].token_ids != forks[1].token_ids
    assert llm.generate(prompt, second)[0].outputs == forks[1:]
    with llm.restore(tmp_path) as restored:
        assert restored.generate(second) == forks[1]
    assert_no_page_lost(llm)
