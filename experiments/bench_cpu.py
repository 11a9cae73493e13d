"""SmolLM2 in float32 on a CPU, beside transformers, interleaved in one run."""

import argparse
import json
import resource
import statistics
import subprocess
import time
from pathlib import Path

import jax
import numpy as np

import jaxpaged as jp
from experiments.peers import MODEL

STEPS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has transformers")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    command = [arguments.peer_python, Path(__file__).with_name("peers.py")]
    prompts = np.random.default_rng(0).integers(10, 49_000, (8, 128)).tolist()
    job = json.dumps({"kind": "decode", "prompts": prompts, "steps": STEPS, "samples": 1})
    llm = jp.LLM(MODEL, kv_memory="256MiB")
    params = jp.SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True)
    for _ in range(2):  # Compiles, and caches the prompts, so that each timed step is a decode.
        llm.generate(prompts, params)

    ratios = []
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        print(json.loads(peer.stdout.readline()), f"and jax {jax.__version__}")
        for _ in range(arguments.rounds):
            print(job, file=peer.stdin, flush=True)
            theirs = float(peer.stdout.readline())
            start = time.perf_counter()
            llm.generate(prompts, params)
            ratios.append(theirs / (time.perf_counter() - start))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"decode, 8 sequences: {statistics.median(ratios):.2f}x transformers ({spread})")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    weights = sum(x.nbytes for x in jax.tree.leaves(llm.model)) / 2**20
    print(f"peak memory: weights + pools + {peak - weights - 256:.0f} MiB")


if __name__ == "__main__":
    main()
