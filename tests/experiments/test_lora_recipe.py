import numpy as np
import optax
import pytest
from flax import nnx

import jaxpaged as jp
from experiments.recipes.lora import add_lora, write_adapter
from experiments.recipes.policy_gradient import share_of_even_ids, train
from tests.io.gguf_helpers import written
from tests.support import assert_follows_oracle, assert_logits, engine, fresh, greedy, ids


def share_of_odd_ids(reply):
    """The tiny Llama's replies to this prompt start nearly all even."""
    return 1 - share_of_even_ids(reply)


@pytest.mark.long
def test_the_reward_rises_and_the_folder_gives_the_trained_logits(tmp_path):
    base, tokens = written(tmp_path, quant="Q8_0"), ids(0, 20)
    model = jp.load_model(base, dtype="float32", weights="stored")
    add_lora(model, rank=4, targets=("v_proj", "down_proj"))
    untrained = fresh(tokens, model)
    llm = engine(model, weights="stored", copy_weights=False, num_pages=24)
    options = {"steps": 40, "n": 16, "max_tokens": 2}
    options |= {"model": model, "trainable": nnx.LoRAParam}
    rewards = list(train(llm, [[3, 4, 5]], share_of_odd_ids, optax.adam(3e-3), **options))
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.2

    write_adapter(model, tmp_path / "lora", str(base))
    merged = jp.load_model(tmp_path / "lora", dtype="float32")
    assert abs(fresh(tokens, model) - untrained).max() > 1
    assert_logits(fresh(tokens, merged), fresh(tokens, model))
    assert_follows_oracle(tokens, llm.generate(tokens, greedy(4))[0].outputs[0], merged, True)
