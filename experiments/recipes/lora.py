"""Trains a LoRA on its own samples over a quantised base, and writes it as a PEFT folder."""

import argparse
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import optax
from flax import nnx
from safetensors.numpy import save_file

import jaxpaged as jp
from experiments.recipes.policy_gradient import share_of_even_ids, train


def add_lora(model: Any, rank: int, targets: Collection[str] = ("q_proj", "v_proj")) -> None:
    """Wraps those projections of every layer. The model computes the same until it is trained."""
    rngs = nnx.Rngs(0)
    for _, module in list(nnx.iter_modules(model)):
        for name in targets:
            if (base := getattr(module, name, None)) is not None:
                outputs, inputs = base.weight.shape
                setattr(module, name, nnx.LoRA(inputs, rank, outputs, base_module=base, rngs=rngs))


def write_adapter(model: Any, folder: Path, base: str) -> None:
    """For `adapter=`, and with a text-only base for peft too."""
    loras = {path: x for path, x in nnx.iter_modules(model) if isinstance(x, nnx.LoRA)}
    tensors = {}
    for path, lora in loras.items():
        name = ".".join(map(str, ("base_model.model.model", *path)))
        tensors[f"{name}.lora_A.weight"] = np.ascontiguousarray(lora.lora_a[...].T)
        tensors[f"{name}.lora_B.weight"] = np.ascontiguousarray(lora.lora_b[...].T)
    [rank] = {lora.lora_a.shape[1] for lora in loras.values()}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(Path(base).resolve()) if Path(base).exists() else base,
        "target_modules": sorted({str(path[-1]) for path in loras}),
        "r": rank,
        "lora_alpha": rank,  # nnx.LoRA does not scale its product.
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="int8", help="stored keeps a GGUF's own blocks")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--out", type=Path, default=Path("lora"))
    parser.add_argument("--overwrite", action="store_true", help="replace the adapter in --out")
    args = parser.parse_args()
    # Before the training, which a refusal would waste.
    args.out.mkdir(parents=True, exist_ok=True)
    if (args.out / "config.json").exists():
        parser.error(f"{args.out} holds a model, which would then load as this adapter")
    if any(args.out.glob("adapter_*")) and not args.overwrite:
        parser.error(f"{args.out} holds an adapter: choose another --out, or give --overwrite")

    model = jp.load_model(args.model, dtype="float32", weights=args.weights)
    add_lora(model, args.rank)
    sizes: Any = {"num_pages": 64, "max_len": 64, "max_seqs": 8, "chunk_size": 32}
    # The engine and the gradients read one copy of the base.
    llm = jp.LLM(model, dtype="float32", weights=args.weights, copy_weights=False, **sizes)
    prompt = llm.encode("Once upon a time") if llm.tokenizer else [3, 4, 5]
    optimizer = optax.adam(args.learning_rate)
    only_lora: Any = {"model": model, "trainable": nnx.LoRAParam}
    rewards = train(llm, [prompt], share_of_even_ids, optimizer, steps=args.steps, **only_lora)
    for step, reward in enumerate(rewards):
        print(f"step {step:3}: reward {reward:.2f}, {llm.stats().compiles} compiles", flush=True)
    write_adapter(model, args.out, args.model)
    print(f"wrote {args.out}: load it with jp.LLM({str(args.out)!r})")


if __name__ == "__main__":
    main()
