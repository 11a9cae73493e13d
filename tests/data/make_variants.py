"""Writes variants.json. Needs transformers and torch, which nothing else here does."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

DATA = Path(__file__).parent
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}

# A tiny checkpoint, the keys to remove from its config, and the keys to set.
VARIANTS = {
    "llama-old-rope": (
        "llama",
        ["rope_parameters"],
        {"rope_theta": 20000.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
    ),
    "qwen2-yarn": ("qwen2", ["rope_parameters"], {"rope_theta": 1e6, "rope_scaling": YARN}),
    "qwen3-yarn-options": (
        "qwen3",
        [],
        {
            "rope_parameters": YARN
            | {"rope_theta": 1e4, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False}
            | {"mscale": 1.0, "mscale_all_dim": 0.5}
        },
    ),
    "qwen2-upper-layers-slide": (
        "qwen2",
        ["layer_types"],
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    ),
    "qwen3-unused-window": (
        "qwen3",
        ["layer_types"],
        {"sliding_window": 24, "max_window_layers": 0},
    ),
    "mistral-no-window": ("mistral", [], {"sliding_window": None}),
    "gemma3-old-spelling": (
        "gemma3",
        ["rope_parameters", "layer_types", "_sliding_window_pattern"],
        {
            "sliding_window_pattern": 4,
            "rope_theta": 5e5,
            "rope_local_base_freq": 5e3,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "final_logit_softcapping": 10.0,
        },
    ),
    "gemma4-default-rope": ("gemma4-moe", ["rope_parameters"], {}),
    "qwen3-moe-slides": (
        "qwen3-moe",
        ["num_local_experts", "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"],
        {"num_experts": 4, "use_sliding_window": True, "sliding_window": 24},
    ),
    "smollm3-slides": (
        "smollm3",
        ["layer_types", "no_rope_layers", "rope_parameters"],
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 24},
    ),
    "smollm3-listed": ("smollm3", [], {"no_rope_layers": [0, 1, 1, 1, 0]}),
}


def last_logits(base: str, removed: list[str], changes: dict) -> list[float]:
    config = json.loads((DATA / base / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in removed} | changes
    tokens = torch.tensor(np.load(DATA / base / "golden.npz")["tokens"][None]).long()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        shutil.copy(DATA / base / "model.safetensors", folder)
        Path(folder, "config.json").write_text(json.dumps(config))
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", dtype=torch.float32
        )
        return [round(x, 5) for x in model(tokens).logits[0, -1, :32].tolist()]


if __name__ == "__main__":
    lines = [
        f"{json.dumps(name)}: "
        + json.dumps({"base": v[0], "removed": v[1], "changes": v[2], "logits": last_logits(*v)})
        for name, v in VARIANTS.items()
    ]
    (DATA / "variants.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
