"""PEFT LoRA folders, against what peft itself computes. See tests/data/make_adapters.py."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxpaged as jp
from jaxpaged.cli import main
from jaxpaged.io.hf.files import Files
from jaxpaged.io.lora.adapter import CONFIG, WEIGHTS, Adapter
from jaxpaged.models.weights import encoding
from jaxpaged.models.weights.forms import encoding_of
from jaxpaged.models.weights.sources import named_weights
from pallas_kernels.formats.blocks import BlockType
from tests.io.gguf_helpers import written
from tests.models.helpers import DATA, assert_same_model, config_of, copy_of, golden, run
from tests.support import LETTERS, assert_logits, engine, with_letters

ADAPTERS, LLAMA = DATA / "adapters", DATA / "llama"
Q, UP = "layers.0.self_attn.q_proj", "layers.0.mlp.up_proj"
KEY = f"base_model.model.model.{Q}"


def adapter(folder, name="patterns", tensors=None, **changes):
    """A copy with changes, whose base is the tiny Llama. None removes a tensor."""
    folder.mkdir(exist_ok=True)
    config = json.loads((ADAPTERS / name / CONFIG).read_text())
    config |= {"base_model_name_or_path": str(LLAMA)} | changes
    (folder / CONFIG).write_text(json.dumps(config))
    stored = load_file(ADAPTERS / name / WEIGHTS) | (tensors or {})
    save_file({key: x for key, x in stored.items() if x is not None}, folder / WEIGHTS)
    return folder


def assert_same_weights(one, other):
    assert_same_model(named_weights(one), named_weights(other))


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("patterns", "llama"),
        pytest.param("head", "llama", marks=pytest.mark.slow),
        pytest.param("tied", "llama", marks=pytest.mark.slow),
        pytest.param("new-tokens", "llama", marks=pytest.mark.slow),
        pytest.param("multimodal", "gemma4-dense", marks=pytest.mark.slow),
    ],
)
def test_the_merge_gives_the_logits_of_peft(name, base, monkeypatch):
    monkeypatch.setattr(encoding, "_SLAB", 1000)
    model = jp.load_model(DATA / base, dtype="float32", adapter=ADAPTERS / name)
    want = np.load(ADAPTERS / "golden.npz")[name]
    assert abs(want[:, :256] - golden(base)["logits"][-4:]).max() > 0.1
    assert_logits(run(model, golden(base)["tokens"])[-4:], want)
    assert model.config.tied_embeddings == (name not in ("head", "new-tokens"))


def test_a_folder_loads_as_its_base_with_the_adapter_merged(tmp_path):
    want = jp.load_model(LLAMA, adapter=ADAPTERS / "patterns")
    assert_same_model(jp.load_model(adapter(tmp_path)), want)
    shutil.copy(LLAMA / "config.json", tmp_path)  # Some trainers put the base's beside it.
    assert_same_model(engine(tmp_path, num_pages=24, dtype=None).model, want)
    served = engine(LLAMA, adapter=tmp_path, num_pages=24, dtype=None)
    assert_same_model(served.model, want)


@pytest.mark.parametrize("name", ["patterns", "head"])
def test_a_gguf_and_a_saved_model_are_bases_too(name, tmp_path):
    want = jp.load_model(LLAMA, adapter=ADAPTERS / name)
    jp.save_model(jp.load_model(LLAMA), tmp_path / "saved")
    assert_same_model(jp.load_model(tmp_path / "saved", adapter=ADAPTERS / name), want)
    assert_same_weights(jp.load_model(written(tmp_path), adapter=ADAPTERS / name), want)
    jp.save_model(want, tmp_path / "merged")
    assert_same_weights(jp.load_model(tmp_path / "merged"), want)


def test_a_merged_matrix_is_float32_before_the_form_applies(tmp_path):
    file, options = written(tmp_path, quant="Q8_0"), {"dtype": "float32"}

    def weights(path, **more):
        return named_weights(jp.load_model(path, **options, **more))

    options["adapter"] = ADAPTERS / "patterns"
    stored, merged = weights(file, weights="stored"), weights(LLAMA)
    jp.save_model(jp.load_model(file, **options), tmp_path / "merged")
    int8 = weights(file, weights="int8")
    del options["adapter"]
    name = f"{Q}.weight"
    change = np.asarray(merged[name]) - weights(LLAMA)[name]
    np.testing.assert_allclose(stored[name], np.asarray(weights(file)[name]) + change, atol=1e-6)
    assert encoding_of(stored[f"{UP}.weight"]) is BlockType.Q8_0
    want = weights(tmp_path / "merged", weights="int8")[name]
    assert np.asarray(int8[name].words).tobytes() == np.asarray(want.words).tobytes()


def test_the_adapters_tokenizer_wins_and_keeps_the_bases_template(tmp_path):
    (tmp_path / "base").mkdir()
    base, folder = with_letters(tmp_path / "base", model="llama"), adapter(tmp_path / "lora")
    before = jp.load_model(base).text
    assert jp.load_model(base, adapter=folder).text == before
    shutil.copy(base / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": LETTERS[5]}))
    text = jp.load_model(base, adapter=folder).text
    assert text.end_tokens == before.end_tokens | {7} != before.end_tokens
    assert text.tokenizer.chat_template == before.tokenizer.chat_template is not None


def test_an_adapter_beside_whole_weights_applies_only_if_they_are_its_base(tmp_path):
    copy_of("llama", tmp_path)
    assert_same_weights(jp.load_model(adapter(tmp_path)), jp.load_model(LLAMA))
    found = jp.load_model(adapter(tmp_path, base_model_name_or_path=str(tmp_path)))
    assert_same_weights(found, jp.load_model(LLAMA, adapter=ADAPTERS / "patterns"))


def test_an_override_may_drop_the_adapters_layers_too(tmp_path):
    assert len(jp.load_model(adapter(tmp_path), overrides={"num_hidden_layers": 1}).layers) == 1


@pytest.mark.parametrize("name", ["patterns", "new-tokens"])
def test_the_keys_of_a_state_dict_that_was_saved_as_it_stood(name, tmp_path):
    stored = load_file(ADAPTERS / name / WEIGHTS)
    raw = dict.fromkeys(stored)
    for key, x in stored.items():
        if "layernorm" in key:
            raw[key.replace(".weight", ".modules_to_save.default.weight")] = x
            raw[key.replace(".weight", ".original_module.weight")] = 0 * x
        else:
            raw[re.sub(r"lora_\w+", r"\g<0>.default", key)] = x
    found = jp.load_model(adapter(tmp_path, name, raw))
    assert_same_model(found, jp.load_model(LLAMA, adapter=ADAPTERS / name))


@pytest.mark.parametrize(("listed", "tied"), [([], True), (["embed_tokens"], False)])
def test_a_lone_table_is_the_head_too_unless_it_was_trained_apart(listed, tied, tmp_path):
    table = {"base_model.model.model.embed_tokens.weight": zeros(256, 64)}
    model = jp.load_model(adapter(tmp_path, tensors=table, modules_to_save=listed))
    assert not np.any(model.embed_tokens.weight[...])
    assert (model.lm_head is None) == tied


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3 adapter"),
        ({"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING adapter"),
        ({"use_dora": True}, "sets use_dora"),
        ({"use_a_later_variant": True, "lora_bias": True}, "sets lora_bias, use_a_later_variant"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*changed base"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"r": 4}, "has rank 4, but factors"),
        ({"lora_alpha": "8", "alpha_pattern": {}}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 2}}, "adapter_config.json.*correct the file"),
        ({"base_model_name_or_path": None}, "no base_model_name_or_path.*adapter="),
        ({"base_model_name_or_path": "/no/such/base"}, "cannot open the base.*adapter="),
        ({"base_model_name_or_path": str(ADAPTERS / "head")}, "is the adapter"),
        ({"tensors": {f"{KEY}.lora_B.weight": None}}, "q_proj has only its factor A"),
        ({"tensors": {f"{KEY}.lora_magnitude_vector": zeros(64)}}, "lora_magnitude_vector"),
        ({"tensors": {f"{KEY}.lora_A.weight": zeros(2, 48)}}, r"q_proj.weight has shape \(\d+, 48"),
        ({"tensors": {f"{KEY}.lora_A.weight": np.zeros((2, 64), np.int8)}}, "quantised as I8"),
        ({"tensors": {"base_model.model.score.weight": zeros(2, 64)}}, "score.weight"),
        ({"tensors": {"base_model.model.model.embed_tokens.weight": zeros(9, 64)}}, "no lm_head"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(changes, cause, tmp_path, capsys):
    with pytest.raises(jp.CheckpointError, match=cause):
        jp.load_model(adapter(tmp_path, **changes))
    assert main(["plan", str(tmp_path)]) == 1


@pytest.mark.parametrize(("depth", "cause"), [(2, "tensor for layers.2"), (4, "targets layers.3")])
def test_a_base_of_another_depth_is_refused(depth, cause, tmp_path):
    jp.save_model(jp.init_model(config_of("llama", num_hidden_layers=depth)), tmp_path)
    with pytest.raises(jp.CheckpointError, match=cause):
        jp.load_model(tmp_path, adapter=ADAPTERS / "patterns")


def test_a_base_whose_files_lack_a_tensor_is_still_named(tmp_path):
    base = copy_of("llama", tmp_path, tie_word_embeddings=False)
    with pytest.raises(jp.CheckpointError, match="no tensor lm_head"):
        jp.load_model(base, adapter=ADAPTERS / "head")


def test_a_cut_off_file_and_a_pickle_are_refused(tmp_path):
    file = adapter(tmp_path) / WEIGHTS
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(jp.CheckpointError, match=f"{WEIGHTS} is damaged or truncated"):
        jp.load_model(tmp_path)
    file.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(jp.CheckpointError, match=r"adapter_model\.bin, a pickle"):
        jp.load_model(tmp_path)


def test_an_adapter_goes_only_beside_the_path_of_a_whole_model(tmp_path):
    with pytest.raises(ValueError, match="is an adapter too"):
        jp.load_model(adapter(tmp_path), adapter=tmp_path)
    with pytest.raises(ValueError, match="loaded model cannot take adapter"):
        jp.LLM(jp.load_model(LLAMA), adapter=tmp_path)
    with pytest.raises(jp.CheckpointError, match=f"no '{CONFIG}'"):
        jp.load_model(LLAMA, adapter=LLAMA)


@pytest.mark.filterwarnings("error")
def test_only_a_hub_id_that_plainly_differs_is_refused(tmp_path):
    trained_on = "unsloth/Llama-3.2-1B-Instruct-unsloth-bnb-4bit"
    check = Adapter(Files(adapter(tmp_path, base_model_name_or_path=trained_on))).check_base_name
    check("meta-llama/Llama-3.2-1B-Instruct")
    check("someone/llama3.2-1b-instruct-Q4_K_M-GGUF:Q4_K_M")
    check(str(LLAMA))
    for end in (
        "GPTQ-Int4",
        "FP8-dynamic",
        "NVFP4",
        "quantized.w4a16",
        "MLX-4bit",
        "MTP-GGUF:Q8_0",
    ):
        check(f"someone/Llama-3.2-1B-Instruct-{end}")
    check("bartowski/Meta-Llama-3.2-1B-Instruct-GGUF:Q8_0")
    for other in ("meta-llama/Llama-3.2-1B", "meta-llama/Llama-3.2-3B-Instruct"):
        with pytest.raises(jp.CheckpointError, match=f"trained on {trained_on}, not {other}"):
            check(other)
