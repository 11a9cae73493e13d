"""A 5-shot multiple-choice task through lm-evaluation-harness, beside its transformers backend."""

import argparse
import json
import statistics
import subprocess

import jax
import numpy as np

import jaxpaged as jp
from experiments.benchmarks.eval_task import CHOICES, make_requests, timed_scores
from experiments.timing import MODEL
from jaxpaged.lm_eval import JaxPagedLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has lm-eval[hf]")
    parser.add_argument("--questions", type=int, default=12)
    parser.add_argument("--batch-sizes", nargs="+", default=["1", "4", "16"], help="the peer's")
    args = parser.parse_args()

    model, requests = JaxPagedLM(llm := jp.LLM(MODEL)), make_requests(args.questions)
    length = statistics.mean(len(model.tok_encode("".join(x.args))) for x in requests)
    print(f"jax {jax.__version__}, {llm.backend}: {len(requests)} pairs of {length:.0f} tokens")

    def ours() -> tuple[float, list[list[float]]]:
        llm.clear_cache()
        return timed_scores(model, requests)

    ours()  # To compile.
    before, scores = ours()
    command = [args.peer_python, "-m", "experiments.benchmarks.eval_task", str(args.questions)]
    output = subprocess.check_output([*command, *args.batch_sizes], text=True)
    peer = json.loads(output.splitlines()[-1])
    after, _ = ours()  # On both sides of the peer, in case the machine's speed drifts.
    seconds = (before + after) / 2

    print(
        f"{peer['about']}\n\n| Model | Seconds | Same answer | Largest difference |\n{'|---' * 4}|"
    )
    print(f"| JaxPagedLM | {seconds:.2f} ({before:.2f}, {after:.2f}) | | |")
    for size, (taken, theirs) in peer["runs"].items():
        same = np.equal(np.argmax(scores, axis=1), np.argmax(theirs, axis=1)).sum()
        gap = np.abs(np.subtract(scores, theirs)).max()
        agreement = f"{same} of {len(requests) // CHOICES} | {gap:.1e}"
        print(f"| transformers, batch size {size} | {taken:.2f} | {agreement} |")
    best = min(taken for taken, _ in peer["runs"].values())
    print(f"\nspeed, over transformers at its best batch size (target 3): {best / seconds:.2f}x")


if __name__ == "__main__":
    main()
