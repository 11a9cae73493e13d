"""Answers rows with kvpress's own pipeline, in an environment of its own. JSON goes in and out."""

import json
import sys
import time
from importlib.metadata import version

import kvpress as kp
import torch
import transformers

from experiments.timing import MODEL

PRESSES = {
    "TopTokens(keep, SnapKV())": lambda ratio: kp.SnapKVPress(ratio, window_size=32),
    "TopTokens(keep, KeyDiff())": kp.KeyDiffPress,
    "TopTokens(keep, TOVA())": kp.TOVAPress,
    "TopTokens(keep, ExpectedAttention())": kp.ExpectedAttentionPress,
    "full cache": lambda ratio: None,
}


def main() -> None:
    job = json.load(sys.stdin)
    transformers.logging.disable_progress_bar()
    pipeline = transformers.pipeline("kv-press-text-generation", MODEL, dtype=torch.float32)
    pipeline("To warm up. " * 32, question="Why?", max_new_tokens=2)
    start, predictions = time.perf_counter(), []
    for row in job["rows"]:
        asked = {name: row[name] for name in ("question", "answer_prefix", "max_new_tokens")}
        # kvpress rounds its count down, which 1 - (1 - keep) alone could push below a whole number.
        presses = [PRESSES[method](1 - keep - 1e-9) for method, keep in job["variants"]]
        predictions.append([pipeline(row["context"], press=x, **asked)["answer"] for x in presses])
    seconds = time.perf_counter() - start
    about = f"kvpress {version('kvpress')} on transformers {transformers.__version__}"
    about += f" and torch {torch.__version__}"
    print(json.dumps({"about": about, "seconds": seconds, "predictions": predictions}))


if __name__ == "__main__":
    main()
