"""Writes the checkpoints in ``CONFIGS``, or those named. Needs transformers and torch."""

import copy
import itertools
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

DATA = Path(__file__).parent
LENGTH, PROMPT, REPLY = 100, 37, 24
LEAST_MARGIN = 5e-3  # Between the last token or expert chosen and the next, so none is a near tie.
LEAST_EFFECT = 0.1  # On some logit, of each tensor and each probe.

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN3_MOE = SIZES | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
MIXED = QWEN3_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
SMOLLM3 = SIZES | {"model_type": "smollm3", "num_hidden_layers": 5, "intermediate_size": 32}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 128.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 2.0,
    "beta_slow": 0.25,
    "mscale": 1.0,
    "mscale_all_dim": 0.5,
    "llama_4_scaling_beta": 0.3,
}
GLM = SIZES | {"model_type": "glm4_moe_lite", "num_hidden_layers": 2, "num_key_value_heads": 4}
GLM |= {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12}
GLM |= {"v_head_dim": 24, "intermediate_size": 32, "moe_intermediate_size": 16}
GLM |= {"n_routed_experts": 4, "num_experts_per_tok": 2}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 2}


def mistral3(**rope: float) -> dict:
    text = {"model_type": "ministral3", "num_hidden_layers": 2, "head_dim": 32}
    return {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "text_config": SIZES | text | {"rope_parameters": YARN | rope},
        "vision_config": VISION | {"model_type": "pixtral", "num_attention_heads": 2},
    }


# Each config, and then its probes: configs that must give other logits from the same weights.
CONFIGS = {
    "qwen3-moe": [
        QWEN3_MOE,
        QWEN3_MOE | {"norm_topk_prob": False},
        QWEN3_MOE | {"num_experts_per_tok": 3},
    ],
    "qwen3-moe-mixed": [MIXED | {"norm_topk_prob": False}, MIXED],
    "glm4-moe-lite": [
        GLM,
        GLM | {"rope_interleave": False},
        GLM | {"norm_topk_prob": False},
        GLM | {"routed_scaling_factor": 1.0},
    ],
    "smollm3": [
        SMOLLM3,
        SMOLLM3 | {"no_rope_layers": [1] * 5},
        SMOLLM3 | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    ],
    "mistral3": [
        mistral3(),
        mistral3(llama_4_scaling_beta=0.0),
        mistral3(mscale_all_dim=1.0),
        mistral3(beta_fast=32.0),
        mistral3(beta_slow=1.0),
    ],
}


def build(config: dict, seed: int) -> torch.nn.Module:
    is_multimodal = "text_config" in config
    auto = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_config(
        transformers.AutoConfig.for_model(**copy.deepcopy(config)), attn_implementation="eager"
    )
    rng = np.random.default_rng(seed)
    for name, x in model.named_parameters():
        if x.ndim > 1:
            gain = 0.3 if "o_proj" in name or "down_proj" in name else 1.5
            values = rng.normal(0, gain * x.shape[-1] ** -0.5, x.shape)
        else:
            values = rng.uniform(0.5, 1.5, x.shape)
        if name.endswith("model.norm.weight"):  # Signs keep a tied head from echoing its input.
            values *= rng.choice([-2.3, 2.3], x.shape)
        x.copy_(torch.from_numpy(values))
    for name, x in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            x.copy_(torch.from_numpy(rng.normal(0, 0.2, x.shape)))
    return model.eval()


def logits_of(model: torch.nn.Module, tokens: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def margin(scores: torch.Tensor, chosen: int) -> float:
    best = scores.topk(chosen + 1).values
    return float((best[:, -2] - best[:, -1]).min())


def ranking(gate: torch.nn.Module, logits: torch.Tensor) -> torch.Tensor:
    """What a router chooses by. A sigmoid's slope is at most a quarter."""
    bias = getattr(gate, "e_score_correction_bias", None)
    return logits if bias is None else 4 * (logits.sigmoid() + bias)


def goldens(model: torch.nn.Module, seed: int) -> dict | None:
    """None if a choice is too close to call, or if the reply is dull or ends."""
    tokens = np.random.default_rng(seed).integers(3, SIZES["vocab_size"], LENGTH).tolist()
    text, margins = tokens[:PROMPT], []
    for _ in range(REPLY):
        text.append(int(logits_of(model, text)[-1].argmax()))
    hooks = [
        x.register_forward_hook(
            lambda gate, _, out: margins.append(margin(ranking(gate, out[0]), gate.top_k))
        )
        for name, x in model.named_modules()
        if name.endswith("mlp.gate")
    ]
    logits, reply = logits_of(model, tokens), text[PROMPT:]
    margins += [margin(logits, 1), margin(logits_of(model, text), 1)]
    for hook in hooks:
        hook.remove()
    if min(margins) < LEAST_MARGIN or len(set(reply)) < REPLY // 2 or min(reply) < 3:
        return None
    ids = {"tokens": tokens, "greedy": reply, "greedy_prompt_len": PROMPT}
    return {key: np.array(x, np.int32) for key, x in ids.items()} | {"logits": logits.numpy()}


def write(name: str, config: dict, *probes: dict) -> None:
    for seed in itertools.count():
        if golden := goldens(model := build(config, seed), seed):
            break

    def effect(other: torch.nn.Module) -> float:
        logits = logits_of(other, golden["tokens"].tolist()).numpy()
        return float(np.abs(logits - golden["logits"]).max())

    effects = [effect(build(probe, seed)) for probe in probes]
    for key, x in model.named_parameters():
        if "vision" not in key and "projector" not in key:
            kept = x.clone()
            x.fill_(x.ndim == 1)
            effects.append(effect(model))
            x.copy_(kept)
    print(f"{name}: seed {seed}, least effect {min(effects):.2f}")
    assert min(effects) > LEAST_EFFECT
    model.save_pretrained(DATA / name)
    np.savez(DATA / name / "golden.npz", **golden)


if __name__ == "__main__":
    with torch.no_grad():
        for name in sys.argv[1:] or CONFIGS:
            write(name, *CONFIGS[name])
