"""Every family against transformers."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxpaged.io.checkpoint import load_model
from tests.kernels.backends import long
from tests.models.helpers import BEYOND_KV, CHECKPOINTS, DATA, copy_of, dense, golden, paged, run

VARIANTS = json.loads((DATA / "variants.json").read_text())
# Llama, Qwen2 and the experts have quick tests of their own.
QUICK = ["gemma4-dense", "gemma4-edge", "gemma3"]


def slow_unless(quick, *values):
    return pytest.param(*values, marks=() if quick else pytest.mark.slow)


def cases(quick, *values):
    """One for each checkpoint. CI runs those of ``BEYOND_KV`` only on pages and in chunks."""
    return [
        long(name, *values) if name in BEYOND_KV else slow_unless(name in quick, name, *values)
        for name in CHECKPOINTS
    ]


def assert_matches(name, chunks, cache, **options):
    tokens, expected = (golden(name)[key][: sum(chunks)] for key in ("tokens", "logits"))
    logits = run(load_model(DATA / name, dtype="float32"), tokens, chunks, cache, **options)
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)
    np.testing.assert_array_equal(logits.argmax(-1), expected.argmax(-1))


@pytest.mark.parametrize(
    ("name", "cache"),
    [pytest.param(name, paged, marks=pytest.mark.slow) for name in CHECKPOINTS]
    + cases(QUICK, dense),
)
def test_logits_match_whole_and_in_chunks(name, cache):
    """30 + 10 is where a layer that borrows KV would read its donor's length too late."""
    assert_matches(name, [100], cache)
    assert_matches(name, [30, 10, 1, 1, 58], cache)


@pytest.mark.parametrize("name", cases(["llama"]))
def test_logits_and_greedy_decoding_match_one_token_at_a_time(name):
    assert_matches(name, [1] * 100, paged, padded_to=1)
    model, expected = load_model(DATA / name, dtype="float32"), golden(name)
    prompt = expected["tokens"][: expected["greedy_prompt_len"]]
    # If every token is the top one after those before it, then greedy decoding gives them all.
    tokens = np.concatenate([prompt, expected["greedy"][:-1]])
    logits = run(model, tokens, [1] * len(tokens), paged, padded_to=1)
    np.testing.assert_array_equal(logits[len(prompt) - 1 :].argmax(-1), expected["greedy"])


@pytest.mark.parametrize("name", [slow_unless(name == "qwen2-yarn", name) for name in VARIANTS])
def test_config_variants_match(name, tmp_path):
    case = VARIANTS[name]
    folder = copy_of(case["base"], tmp_path, case["removed"], **case["changes"])
    logits = run(load_model(folder, dtype="float32"), golden(case["base"])["tokens"])
    np.testing.assert_allclose(logits[-1, :32], case["logits"], atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-moe", "gemma3", "qwen2"])
def test_bfloat16_is_as_close_as_that_of_transformers(name):
    """transformers in bfloat16 is off by 0.05 to 0.11, and keeps 90% or more of the top tokens."""
    expected = golden(name)
    logits = run(load_model(DATA / name, dtype="bfloat16"), expected["tokens"])
    assert logits.dtype == np.float32
    assert np.abs(logits - expected["logits"]).mean() < 0.15
    assert np.mean(logits.argmax(-1) == expected["logits"].argmax(-1)) >= 0.88


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "their_error"),
    [
        ("qwen3.5", 0.063),
        ("qwen3.5-moe", 0.093),
        ("lfm2", 0.063),
        ("gpt-oss", 0.135),
        ("deepseek-v3", 0.194),
    ],
)
def test_bfloat16_is_as_close_with_states_sinks_and_latents(name, their_error):
    """Beside each is the mean error of transformers, which keeps 88% or more of the top tokens."""
    tokens, expected = (golden(name)[key][:100] for key in ("tokens", "logits"))
    logits = run(load_model(DATA / name, dtype="bfloat16"), tokens, cache=paged)
    assert np.abs(logits - expected).mean() < 1.25 * their_error
    assert np.mean(logits.argmax(-1) == expected.argmax(-1)) >= 0.88


def test_llama_loads_and_adds_all_its_biases(tmp_path):
    folder = copy_of("llama", tmp_path, attention_bias=True, mlp_bias=True)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if "_proj" in name:
            tensors[name.replace("weight", "bias")] = np.arange(len(weight), dtype=np.float32)
    save_file(tensors, folder / "model.safetensors")
    model = load_model(folder, dtype="float32")
    assert len(jax.tree.leaves(model)) == len(tensors)
    output = model.layers[0].mlp.down_proj(np.zeros((1, 128), np.float32))
    np.testing.assert_array_equal(output, [np.arange(64)])
