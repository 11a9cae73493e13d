"""Each recipe against a plainer way to the same answer."""

import runpy
import sys

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpaged as jp
from experiments.recipes.attention_map import attention_map, draw
from experiments.recipes.beam_search import beam_search
from experiments.recipes.kivi import Kivi, compare, quantise
from experiments.recipes.own_model import OwnModel
from experiments.recipes.policy_gradient import share_of_even_ids, train
from jaxpaged.models.weights.sources import named_weights
from tests.support import (
    assert_follows_oracle,
    engine,
    fresh,
    ids,
    paged,
    tiny,
)


def plain_beam_search(prompt, width, steps):
    """Every beam is computed from its start on a `DenseKV`, at every step."""
    beams = [(0.0, [])]
    for _ in range(steps):
        candidates = [
            (score + logprob, [*tokens, token])
            for score, tokens in beams
            for token, logprob in enumerate(jax.nn.log_softmax(fresh(prompt + tokens)[-1]).tolist())
        ]
        beams = sorted(candidates, reverse=True)[:width]
    return beams


@pytest.mark.slow
def test_beam_search_equals_a_plain_search_across_the_window():
    prompt, cache = ids(0, 13), paged()
    logits = cache.feed(0, prompt)[-1]
    beams, cache.kv = beam_search(tiny(), cache.kv, logits, width=3, steps=32)
    scores, tokens = zip(*plain_beam_search(prompt, width=3, steps=32), strict=True)
    assert beams.ok
    assert beams.tokens.tolist() == list(tokens)
    np.testing.assert_allclose(beams.scores, scores, rtol=0, atol=1e-2)
    cache.kv.check()
    assert cache.free == cache.kv.total_pages

    logits = cache.feed(0, ids(0, 250))[-1]  # Six tokens short of max_len.
    assert not beam_search(tiny(), cache.kv, logits, width=3, steps=32)[0].ok


@pytest.mark.slow
def test_the_reward_rises_and_nothing_recompiles(caplog):
    llm = engine()
    steps = train(llm, [ids(0, 5), ids(1, 7)], share_of_even_ids, optax.adam(3e-3), steps=30, n=4)
    first = [next(steps) for _ in range(5)]
    compiles = llm.stats().compiles
    with jax.log_compiles():
        later = list(steps)
    assert np.mean(later[-5:]) > np.mean(first) + 0.2
    assert llm.stats().compiles == compiles
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_training_some_weights_on_shared_buffers_with_a_seed_for_each_prompt():
    llm, replies = engine(copy_weights=False), []

    def reward(reply):
        replies.append(reply)
        return share_of_even_ids(reply)

    layers = nnx.All(nnx.Param, nnx.PathContains("layers"))
    next(train(llm, [[5], [5]], reward, optax.adam(3e-3), steps=1, n=4, trainable=layers))
    assert replies[:4] != replies[4:]
    before, after = named_weights(tiny()), named_weights(llm.model)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed
    assert all(name.startswith("layers.") for name in changed)


@pytest.mark.slow
def test_the_own_model_equals_its_dense_form():
    model, prompt = OwnModel(), ids(0, 64)
    params = jp.SamplingParams(n=2, max_tokens=30, seed=0)
    for output in engine(model).generate(prompt, params, keep=True)[0].outputs:
        assert_follows_oracle(prompt, output, model)
        assert output.context.pages["sliding"] < output.context.pages["global"]


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "visible"), [(2, 24), (1, 40)], ids=["sliding", "global"])
def test_the_attention_map_spreads_each_query_over_what_it_sees(layer, visible):
    weights = attention_map(tiny(), ids(0, 40), layer)
    np.testing.assert_allclose(weights.sum(axis=2), 1, atol=1e-5)
    assert np.flatnonzero(weights[:, -1].sum(axis=0)).tolist() == list(range(40 - visible, 40))
    assert len(draw(weights, "title").axes) == 4 + 1  # The heads and the colour bar.


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("recipes.lora --model ./absent", "lora/adapter_model.safetensors"),
        ("recipes.lora --model ./absent --out base --overwrite", "base/config.json"),
        ("recipes.attention_map --model ./absent", "attention.png"),
        ("recipes.attention_map --model ./absent --out map", "map.png"),
        ("tools.write_gguf absent old.gguf", "old.gguf"),
    ],
)
def test_earlier_work_is_refused_before_a_model_loads(command, kept, tmp_path, monkeypatch, capsys):
    (path := tmp_path / kept).parent.mkdir(exist_ok=True)
    path.write_text("earlier work")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", command.split())
    with pytest.raises(SystemExit) as error:
        runpy.run_module(f"experiments.{sys.argv[0]}", run_name="__main__")
    assert f"{kept.split('/')[0]} " in f"{error.value} {capsys.readouterr().err.splitlines()[-1:]}"
    assert path.read_text() == "earlier work"


def test_the_quantiser_picks_the_nearest_even_level():
    x = np.array([[0, 0.4, 1.6, 3, 5, 5, 5, 5], [-6, 6, 0.1, -3.9, 1, 2, 3, 4]], np.float32)
    wanted = [[0, 0, 2, 3, 5, 5, 5, 5], [-6, 6, 2, -2, 1, 2, 3, 4]]
    np.testing.assert_allclose(quantise(x, 2, axis=1, group=4), wanted, atol=1e-6)
    np.testing.assert_allclose(quantise(x.T, 2, axis=0, group=4).T, wanted, atol=1e-6)


@pytest.mark.parametrize("bits", [2, 4])
def test_kivi_groups_keys_by_channel_and_values_by_token_and_spares_the_recent(bits):
    def nearest(group):
        levels = np.linspace(group.min(), group.max(), 2**bits)
        return levels[abs(group[:, None] - levels).argmin(axis=1)]

    keys, values = np.random.default_rng(0).standard_normal((2, 30, 2, 16), np.float32)
    got = Kivi(bits, group=8, residual=9)(0, keys, values)
    for part in (slice(0, 8), slice(8, 16)):  # The other 14 tokens stay.
        keys[part] = np.apply_along_axis(nearest, 0, keys[part])
        values[:16, :, part] = np.apply_along_axis(nearest, 2, values[:16, :, part])
    np.testing.assert_allclose(got, (keys, values), atol=1e-5)


@pytest.mark.slow
def test_fewer_bits_lose_more_beside_the_untouched_cache():
    document, later = ids(0, 100), ids(1, 30)
    transforms = [Kivi(bits, group=8, residual=4) for bits in (8, 4, 2)]
    results = compare(engine().context(document), [*transforms, Kivi(1, residual=100)], later)
    logprobs = np.asarray(jax.nn.log_softmax(fresh(document + later)[100:-1]))
    assert results["untouched"][0] == pytest.approx(
        -logprobs[range(29), later[1:]].mean(), abs=1e-3
    )
    assert 0 < results["8 bits"][1] < results["4 bits"][1] < results["2 bits"][1]
    assert results["1 bits"] == pytest.approx(results["untouched"], abs=1e-6)
