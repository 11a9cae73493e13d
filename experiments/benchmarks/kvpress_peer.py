"""Times NVIDIA's kvpress, in an environment of its own. Reads one job, and writes JSON."""

import json
import sys
import time
from importlib.metadata import version

import kvpress as kp
import torch
import transformers

from experiments.timing import MODEL


def presses(budget: int, length: int) -> dict[str, kp.BasePress]:
    ratio = 1 - (budget + 1e-6) / length  # kvpress rounds its count down.
    snap = {"window_size": 32, "kernel_size": 5}
    return {
        "KeyNorm": kp.KnormPress(ratio),
        "KeyDiff": kp.KeyDiffPress(ratio),
        "Streaming": kp.StreamingLLMPress(ratio, n_sink=4),
        "Rerotated": kp.KeyRerotationPress(kp.StreamingLLMPress(ratio, n_sink=4)),
        "TOVA": kp.TOVAPress(ratio),
        "SnapKV": kp.SnapKVPress(ratio, **snap),
        "Observed": kp.ObservedAttentionPress(ratio),
        "PyramidKV": kp.PyramidKVPress(ratio, beta=4, **snap),
        "AdaKV": kp.AdaKVPress(kp.SnapKVPress(ratio, **snap), alpha_safeguard=0.2),
    }


@torch.no_grad()
def answer(model, name: str, document: list[int], question: list[int], budget: int) -> list[int]:
    """The likeliest token after each of the question's. A press acts during a prefill."""
    model.set_attn_implementation("eager" if name == "Observed" else "sdpa")
    cache = transformers.DynamicCache()
    with presses(budget, len(document))[name](model):
        model.model(torch.tensor([document]), past_key_values=cache)
    tokens = torch.tensor([question])
    positions = torch.arange(len(question))[None] + (
        budget if name == "Rerotated" else len(document)
    )
    # One mask cannot serve layers of different lengths, but a single token needs none.
    size = 1 if name == "PyramidKV" else len(question)
    parts = zip(tokens.split(size, 1), positions.split(size, 1), strict=True)
    logits = [model(x, past_key_values=cache, position_ids=at).logits[0] for x, at in parts]
    return torch.cat(logits).argmax(dim=1).tolist()


def main() -> None:
    job = json.load(sys.stdin)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    answer(model, "SnapKV", job["document"][:128], job["question"], 64)  # To warm up.
    seconds, tokens = {}, {}
    for name in job["methods"]:
        start = time.perf_counter()
        tokens[name] = answer(model, name, job["document"], job["question"], job["budget"])
        seconds[name] = time.perf_counter() - start
    about = f"kvpress {version('kvpress')} on transformers {transformers.__version__}"
    about += f" and torch {torch.__version__}"
    print(json.dumps({"about": about, "seconds": seconds, "tokens": tokens}))


if __name__ == "__main__":
    main()
