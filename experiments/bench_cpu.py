"""SmolLM2 in float32 on a CPU, beside transformers and llama.cpp, interleaved in one run."""

import argparse
import contextlib
import functools
import json
import resource
import statistics
import subprocess
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxpaged as jp
from experiments.timing import MODEL, compare, ratio, timed

PEERS = ("llama.cpp F32", "transformers", "llama.cpp Q8_0")
POOL_MIB = 384


def _prompts(count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(10, 49_000, (count, length)).tolist()


JOBS = {
    "prefill of 512 tokens": ("prefill", {"prompts": _prompts(1, 512)}),
    "decode, 1 sequence": ("decode", {"prompts": _prompts(1, 128), "steps": 32}),
    "decode, 8 sequences": ("decode", {"prompts": _prompts(8, 128), "steps": 32}),
    "decode, 32 sequences": ("decode", {"prompts": _prompts(32, 128), "steps": 32}),
    "8 samples of 32 tokens": ("fork", {"prompts": _prompts(1, 512), "steps": 32, "samples": 8}),
}


class Ours:
    def __init__(self) -> None:
        self.llm = jp.LLM(MODEL, kv_memory=f"{POOL_MIB}MiB", prefix_cache=False)
        self._contexts: list[jp.Context] = []

    def prefill(self, prompts: list[list[int]]) -> float:
        return self._generate(prompts, temperature=0, max_tokens=1)

    def decode(self, prompts: list[list[int]], steps: int) -> float:
        if [context.token_ids for context in self._contexts] != prompts:
            self._contexts = [self.llm.context(prompt) for prompt in prompts]
        return self._generate(self._contexts, temperature=0, max_tokens=steps + 1)

    def fork(self, prompts: list[list[int]], steps: int, samples: int) -> float:
        return self._generate(prompts, n=samples, temperature=0.8, top_k=40, max_tokens=steps)

    def _generate(self, prompts: Any, **options: Any) -> float:
        params = jp.SamplingParams(ignore_eos=True, seed=0, **options)
        return timed(lambda: self.llm.generate(prompts, params))()


@contextlib.contextmanager
def start_peer(python: str, name: str) -> Iterator[Any]:
    command, pipe = [python, "-m", "experiments.peers", name], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def run(*job: Any) -> float:
            print(json.dumps(job), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        print(process.stdout.readline().strip())
        yield run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has the peers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="only the jobs whose names contain this")
    arguments = parser.parse_args()

    print(f"jaxpaged on JAX {jax.__version__}")
    ours = Ours()
    with contextlib.ExitStack() as stack:
        peers = {x: stack.enter_context(start_peer(arguments.peer_python, x)) for x in PEERS}
        print("\n| Job | Our seconds |", " | ".join(f"Over {name}" for name in PEERS), "|")
        print("|---" * (2 + len(PEERS)) + "|")
        for title, (kind, job) in JOBS.items():
            if arguments.only in title:
                timers = {name: functools.partial(run, kind, job) for name, run in peers.items()}
                own = functools.partial(getattr(ours, kind), **job)
                seconds = compare(arguments.rounds, ours=own, **timers)
                cells = " | ".join(ratio(seconds[name], seconds["ours"]) for name in PEERS)
                print(
                    f"| {title} | {statistics.median(seconds['ours']):.2f} | {cells} |", flush=True
                )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(ours.llm.model)) / 2**20
    print(
        f"\npeak memory, compiling included: weights + pools + {peak - weights - POOL_MIB:.0f} MiB"
    )


if __name__ == "__main__":
    main()
