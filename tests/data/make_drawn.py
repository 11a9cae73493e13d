"""Writes drawn.json. Needs peft, transformers and torch: python -m tests.data.make_drawn"""

import copy
import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors.numpy import load_file

from tests.models.drawn import TOKENS, summary, write_drawn, write_drawn_adapter

SIZES = {"vocab_size": 128, "hidden_size": 96, "num_hidden_layers": 2, "intermediate_size": 64}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 2048}
YARN = {"factor": 32.0, "original_max_position_embeddings": 64, "beta_fast": 4, "beta_slow": 1}

QWEN = SIZES | {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 2,
    "head_dim": 32,
    "attn_output_gate": True,
    "mtp_num_hidden_layers": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
QWEN_MOE = QWEN | {"model_type": "qwen3_5_moe_text", "mlp_only_layers": [], "num_experts": 3}
QWEN_MOE |= {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_MOE |= {"shared_expert_intermediate_size": 40, "linear_conv_kernel_dim": 2}
QWEN_YARN = QWEN | {"rope_parameters": None, "rope_theta": 1e4, "partial_rotary_factor": 0.75}
QWEN_YARN |= {"rope_scaling": YARN | {"rope_type": "yarn"}, "attention_bias": True}
QWEN_YARN |= {"linear_num_key_heads": 6, "linear_conv_kernel_dim": 6, "hidden_act": "gelu"}
QWEN_VISION = {"depth": 0, "hidden_size": 8, "num_heads": 2, "patch_size": 2}
QWEN_VISION |= {"out_hidden_size": 96, "num_position_embeddings": 4}
QWEN_GUESSES = {"mtp.fc.weight": [96, 192], "mtp.layers.0.input_layernorm.weight": [96]}

LFM2 = SIZES | {"model_type": "lfm2", "num_hidden_layers": 3, "full_attn_idxs": [1]}
LFM2 |= {"block_ff_dim": 100, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.5}
LFM2 |= {"conv_dim": 96, "use_pos_enc": True, "rope_theta": 1e5, "tie_embedding": True}
LFM2_BIASED = LFM2 | {"conv_bias": True, "conv_L_cache": 5, "tie_embedding": False}
LFM2_BIASED |= {"block_auto_adjust_ff_dim": False, "norm_eps": 0.01}
SIGLIP = {"model_type": "siglip2_vision_model", "hidden_size": 8, "intermediate_size": 8}
SIGLIP |= {"num_hidden_layers": 1, "num_attention_heads": 2, "vision_use_head": False}

GPT_OSS = SIZES | {"model_type": "gpt_oss", "head_dim": 32, "sliding_window": 20}
GPT_OSS |= {"num_local_experts": 4, "num_experts_per_tok": 3, "experts_per_token": 3}
GPT_OSS |= {"rope_theta": 150000, "rope_scaling": YARN | {"rope_type": "yarn", "truncate": False}}
# With square experts, as the published ones are, a missed transpose changes no shape.
GPT_OSS |= {"intermediate_size": 96, "swiglu_limit": 1.5}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}

LATENT = SIZES | {"num_key_value_heads": 6, "kv_lora_rank": 40, "q_lora_rank": 24}
LATENT |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 20}
LATENT |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT |= {"first_k_dense_replace": 1, "topk_method": "noaux_tc", "num_nextn_predict_layers": 1}
DEEPSEEK = LATENT | {"model_type": "deepseek_v3", "n_group": 2, "topk_group": 1}
DEEPSEEK |= {"scoring_func": "sigmoid", "moe_layer_freq": 1, "n_shared_experts": 2}
DEEPSEEK |= {"rope_theta": 10000}
DEEPSEEK |= {"rope_scaling": YARN | {"type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.3}}
DEEPSEEK_PLAIN = DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "n_group": 1}
DEEPSEEK_PLAIN |= {"n_shared_experts": 0, "norm_topk_prob": False, "attention_bias": True}
DEEPSEEK_PLAIN |= {"first_k_dense_replace": 0, "rope_scaling": YARN | {"type": "yarn"}}
GLM = LATENT | {"model_type": "glm4_moe_lite", "rope_theta": 1e6, "rope_scaling": None}
GLM |= {"partial_rotary_factor": 1.0, "attention_bias": True, "rms_norm_eps": 0.01}
GLM_LISTED = GLM | {"mlp_layer_types": ["sparse", "dense"], "tie_word_embeddings": True}
GLM_LISTED |= {"rope_scaling": {"rope_type": "linear", "factor": 4.0, "mscale_all_dim": 1.0}}
NEXT_LAYER = {
    "model.layers.2.eh_proj.weight": [96, 192],
    "model.layers.2.embed_tokens.weight": [128, 96],
    "model.layers.2.input_layernorm.weight": [96],
    "model.layers.2.shared_head.head.weight": [128, 96],
}


def qwen(text, **outer):
    kind = text["model_type"].removesuffix("_text")
    return {"model_type": kind, "text_config": text, "vision_config": QWEN_VISION} | outer


def lfm2_vl(text, **outer):
    wrapper = {"model_type": "lfm2_vl", "projector_hidden_size": 8, "vision_config": SIGLIP}
    return wrapper | {"text_config": text} | outer


LLAMA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LATENT_TARGETS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
QWEN_TARGETS = ["q_proj", "in_proj_qkv", "in_proj_a", "out_proj", "shared_expert_gate"]

# The keywords of `case`.
CASES = {
    "qwen3.5-wrapped": {"config": qwen(QWEN, tie_word_embeddings=True), "unused": QWEN_GUESSES},
    "qwen3.5-yarn": {"config": QWEN_YARN},
    "qwen3.5-moe-wrapped": {"config": qwen(QWEN_MOE), "unused": QWEN_GUESSES, "fused": True},
    "qwen3.5-lora": {"config": qwen(QWEN), "lora": {"target_modules": "all-linear"}},
    "qwen3.5-moe-lora": {"config": QWEN_MOE, "lora": {"target_modules": QWEN_TARGETS}},
    "lfm2-biased": {"config": LFM2_BIASED},
    "lfm2-wrapped": {"config": lfm2_vl(LFM2 | {"tie_embedding": False})},
    "lfm2-lora": {
        "config": lfm2_vl(LFM2, tie_embedding=False),
        "lora": {"target_modules": "all-linear", "modules_to_save": ["ffn_norm"]},
    },
    "lfm2-lora-for-llama": {"config": LFM2, "lora": {"target_modules": LLAMA_TARGETS}},
    "gpt-oss-mxfp4": {"config": GPT_OSS | {"quantization_config": MXFP4}},
    "gpt-oss-lora": {
        "config": GPT_OSS | {"quantization_config": MXFP4},
        "lora": {"target_modules": ["q_proj", "o_proj"], "bias": "all"},
    },
    "gpt-oss-trained-experts": {
        "config": GPT_OSS | {"attention_bias": False, "swiglu_alpha": 1.0},
        "lora": {"target_modules": ["v_proj"], "modules_to_save": ["experts"]},
    },
    "deepseek-v3-old-spelling": {"config": DEEPSEEK, "unused": NEXT_LAYER},
    "deepseek-v3-plain": {"config": DEEPSEEK_PLAIN, "fused": True},
    "deepseek-v3-lora": {"config": DEEPSEEK, "lora": {"target_modules": LATENT_TARGETS}},
    "glm4-moe-lite-lora": {
        "config": GLM,
        "unused": NEXT_LAYER,
        "lora": {"target_modules": LATENT_TARGETS},
    },
    "glm4-moe-lite-listed": {"config": GLM_LISTED},
}


def saved_shapes(model, file, **options):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, **options)
        return {name: list(x.shape) for name, x in load_file(Path(folder, file)).items()}


def in_mxfp4(shapes):
    packed = dict(shapes)
    for name in shapes:
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            count, inputs, outputs = packed.pop(name)
            packed[f"{name}_scales"] = [count, outputs, inputs // 32]
            packed[f"{name}_blocks"] = [count, outputs, inputs // 32, 16]
    return packed


def case(folder, config, unused=None, fused=False, lora=None):
    """``unused`` has the shapes of tensors to skip, and ``lora`` the keywords of LoraConfig."""
    auto = "AutoModelForImageTextToText" if "text_config" in config else "AutoModelForCausalLM"
    auto, plain = getattr(transformers, auto), copy.deepcopy(config)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    is_packed = plain.pop("quantization_config", None)
    blank = auto.from_config(transformers.AutoConfig.for_model(**plain))
    shapes = saved_shapes(blank, "model.safetensors", save_original_format=not fused)
    if is_packed:
        shapes = in_mxfp4(shapes)
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    found = {"config": config, "shapes": shapes | (unused or {})}
    model, report = auto.from_pretrained(
        write_drawn(folder, **found), output_loading_info=True, **options
    )
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    model.float()  # MXFP4 is dequantised to bfloat16, which holds it exactly.
    if lora:
        settings = {"r": 2, "lora_alpha": 1} | lora
        blank = peft.get_peft_model(blank, peft.LoraConfig(**settings))
        if settings["target_modules"] == "all-linear":
            settings["target_modules"] = sorted(blank.peft_config["default"].target_modules)
        found["adapter"] = {
            "config": settings | {"peft_type": "LORA"},
            "shapes": saved_shapes(blank, "adapter_model.safetensors", save_embedding_layers=False),
        }
        adapter = write_drawn_adapter(folder / "adapter", **found["adapter"])
        model = peft.PeftModel.from_pretrained(model, adapter).eval()
    logits = model(input_ids=torch.tensor(TOKENS[None]).long(), use_cache=False).logits[0].numpy()
    rounded = [round(x, 5) for x in summary(logits).tolist()]
    return found | {"logits": rounded, "best": logits.argmax(axis=1).tolist()}


if __name__ == "__main__":
    lines = []
    for name, recipe in CASES.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            found = case(Path(folder), **recipe)
        lines.append(f"{json.dumps(name)}: {json.dumps(found, separators=(',', ':'))}")
    Path(__file__).with_name("drawn.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
