"""From config.json to a ModelConfig."""

import contextlib
import json

import numpy as np
import pytest

from jaxpaged.models.families import parse_config
from tests.models.helpers import CHECKPOINTS, DATA, GEMMA4, config_of


@pytest.mark.parametrize("name", GEMMA4)
def test_both_spellings_of_gemma4_are_one_config(name):
    published = json.loads((DATA / name / "config.published.json").read_text())
    assert parse_config(published) == parse_config(config_of(name))


def test_gemma4_12b():
    path = DATA.parents[1] / "experiments/gemma4-12b.config.json"
    config = parse_config(json.loads(path.read_text()))
    shapes = [(x.q_heads, x.kv_heads, x.head_dim, x.window) for x in config.layers]
    assert shapes == ([(16, 8, 256, 1024)] * 5 + [(16, 1, 512, None)]) * 8
    # 64 pairs turn, and the exponent still divides by all 512 dims.
    expected = 1e6 ** (-2 * np.arange(64) / 512)
    np.testing.assert_allclose(config.layers[5].rope.frequencies, expected, rtol=2e-7)
    assert len(config.layers[0].rope.frequencies) == 128


def test_borrowing_layers_read_the_last_owner_of_their_kind():
    config = parse_config(config_of("gemma4-edge"))
    assert [x.donor for x in config.layers] == [None] * 5 + [3, 3, 4]
    assert config.mlp_widths == (96,) * 5 + (192,) * 3


def test_the_last_layer_of_gemma4_is_global_whatever_the_config_says():
    config = parse_config(config_of("gemma4-moe", layer_types=["sliding_attention"] * 4))
    assert [x.window for x in config.layers] == [24, 24, 24, None]


def test_the_rotary_base_is_found_at_either_level():
    def with_rope(**values):
        return parse_config(config_of("llama", ["rope_parameters"], **values))

    assert with_rope(rope_theta=500000) == with_rope(rope_parameters={"rope_theta": 5e5})
    assert with_rope(rope_theta=500000) != with_rope(rope_theta=10000) == with_rope()


def test_old_and_new_spellings_of_llama3_rope_agree():
    scaling = config_of("llama")["rope_parameters"]
    theta = scaling.pop("rope_theta")
    old = config_of("llama", ["rope_parameters"], rope_theta=theta, rope_scaling=scaling)
    assert parse_config(old) == parse_config(config_of("llama"))


def test_multimodal_gemma3_takes_defaults_and_caps_no_logits():
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "final_logit_softcapping": 30.0}
    config = parse_config({"model_type": "gemma3", "text_config": text})
    assert (config.vocab_size, config.score_scale, config.logit_softcap) == (262208, 1 / 16, None)
    assert [x.window for x in config.layers[:7]] == [4096] * 5 + [None, 4096]


@pytest.mark.parametrize(
    ("wrapper", "tower"),
    [("mistral3", "mistral"), ("gemma3", "gemma3"), ("gemma4", "gemma4-moe")],
)
@pytest.mark.parametrize("outer", [{}, {"tie_word_embeddings": False}])
def test_the_outer_config_ties_a_multimodal_model_and_does_by_default(wrapper, tower, outer):
    text = config_of(tower, tie_word_embeddings=bool(outer))
    config = parse_config({"model_type": wrapper, "text_config": text, **outer})
    assert config.tied_embeddings == (not outer)
    assert parse_config(json.loads(config.source)) == config


def test_mistral_slides_unless_its_window_is_null():
    assert parse_config(config_of("mistral", ["sliding_window"])).layers[0].window == 4096
    assert parse_config(config_of("mistral", sliding_window=None)).layers[0].window is None


def test_overrides_reach_the_text_tower():
    overrides = {"sliding_window": 1024, "max_position_embeddings": 8192, "num_hidden_layers": 2}
    config = parse_config(config_of("gemma4-dense"), overrides)
    assert ([x.window for x in config.layers], config.max_positions) == ([1024, None], 8192)


def test_an_override_in_the_older_spelling_is_not_hidden_by_the_newer():
    plain = parse_config(config_of("llama", rope_parameters={"rope_theta": 100.0}))
    assert parse_config(config_of("llama"), {"rope_theta": 100, "rope_scaling": None}) == plain
    edge = parse_config(config_of("gemma4-edge"), {"global_head_dim": 128})
    assert [x.head_dim for x in edge.layers[:2]] == [32, 128]
    gemma3 = parse_config(config_of("gemma3"), {"sliding_window_pattern": 2})
    assert [x.window for x in gemma3.layers] == [24, None] * 3


def test_a_window_override_that_would_do_nothing_is_refused():
    with pytest.raises(ValueError, match="use_sliding_window"):
        parse_config(config_of("qwen2"), {"sliding_window": 8})
    overrides = {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}
    assert [x.window for x in parse_config(config_of("qwen2"), overrides).layers] == [None, 8, 8]


@pytest.mark.parametrize(
    ("kinds", "overrides", "cause"),
    [
        ("full_attention", {}, "layer_types must be a list"),
        (["full_attention"] * 7, {}, "list of 6 values, not of 7"),
        (["full_attention"] * 6, {"num_hidden_layers": 7}, "list of 7 values, not of 6"),
        (["linear_attention"] * 6, {}, "each of layer_types must be one of .*'linear_attention'"),
    ],
)
def test_layer_types_must_name_each_layer(kinds, overrides, cause):
    with pytest.raises(ValueError, match=cause):
        parse_config(config_of("gemma3", layer_types=kinds), overrides)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_any_value_of_any_key_parses_or_raises_value_error(name):
    """An exhaustive walk: each value of the config, at any depth, is replaced in turn."""
    junk = [None, True, -1, 0, 10**400, 0.5, float("nan"), "x", [], [[]], {}, {"a": []}]
    config = config_of(name)

    def damage(values):
        for key, original in list(values.items()):
            for values[key] in junk:
                with contextlib.suppress(ValueError):
                    hash(parse_config(config))
            values[key] = original
            if isinstance(original, dict):
                damage(original)

    damage(config)
