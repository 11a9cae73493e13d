"""Writes adapters/. Needs peft, transformers and torch."""

import json
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

DATA = Path(__file__).parent

# A tiny checkpoint, the tokens to add to it, and the keywords of LoraConfig.
ADAPTERS = {
    "patterns": (
        "llama",
        0,
        {
            "target_modules": ["q_proj", "k_proj", "down_proj"],
            "rank_pattern": {"k_proj": 3, "^model.layers.1.mlp.down_proj": 1},
            "alpha_pattern": {r"layers\.[02]\..*q_proj": 9, "proj": 100},
            "use_rslora": True,
            "modules_to_save": ["input_layernorm"],
        },
    ),
    "head": ("llama", 0, {"target_modules": ["lm_head"]}),
    "tied": ("llama", 0, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "new-tokens": ("llama", 8, {"target_modules": ["embed_tokens"]}),
    "multimodal": ("gemma4-dense", 0, {"target_modules": "all-linear"}),
}


def make(name, base, added, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(DATA / base)
    family = getattr(transformers, config.architectures[0])
    model = family.from_pretrained(DATA / base, dtype=torch.float32, attn_implementation="eager")
    if added:
        model.resize_token_embeddings(256 + added, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)

    folder = DATA / "adapters" / name
    model.save_pretrained(folder, save_embedding_layers=bool(added))
    (folder / "README.md").unlink()
    saved = json.loads((folder / "adapter_config.json").read_text())
    saved["base_model_name_or_path"] = f"tests/data/{base}"
    (folder / "adapter_config.json").write_text(json.dumps(saved) + "\n")

    tokens = torch.tensor(np.load(DATA / base / "golden.npz")["tokens"][None]).long()
    trained = model(input_ids=tokens).logits[0]
    if name in ("head", "new-tokens"):  # As peft advises, or its merge would change both.
        head = model.get_output_embeddings()
        head = getattr(head, "base_layer", head)
        head.weight = torch.nn.Parameter(head.weight.clone())
    if name == "tied":  # Merging in place would add the one update twice.
        return trained[-4:].numpy()
    merged = model.merge_and_unload()(input_ids=tokens).logits[0]
    torch.testing.assert_close(merged, trained, rtol=0, atol=1e-3)
    return merged[-4:].numpy()


with torch.no_grad():
    logits = {name: make(name, *recipe) for name, recipe in ADAPTERS.items()}
np.savez(DATA / "adapters" / "golden.npz", **logits)
