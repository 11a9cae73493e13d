"""SmolLM2 on a CPU, beside llama.cpp and transformers, interleaved in one run."""

import argparse
import contextlib
import functools
import json
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxpaged as jp
from experiments.timing import MODEL, compare, ratio, timed
from pallas_kernels.native import library

F32, HALVES = "llama.cpp F32", ("llama.cpp BF16", "llama.cpp F16")
OTHERS = ("llama.cpp Q8_0", "transformers")
POOL_MIB = 384


def random_prompts(count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(10, 49_000, (count, length)).tolist()


JOBS = {
    "prefill of 512 tokens": ("prefill", {"prompts": random_prompts(1, 512)}),
    "decode, 1 sequence": ("decode", {"prompts": random_prompts(1, 128), "steps": 32}),
    "decode, 8 sequences": ("decode", {"prompts": random_prompts(8, 128), "steps": 32}),
    "decode, 32 sequences": ("decode", {"prompts": random_prompts(32, 128), "steps": 32}),
    "8 samples of 32 tokens": (
        "fork",
        {"prompts": random_prompts(1, 512), "steps": 32, "samples": 8},
    ),
}
LARGE_JOBS = {  # For a model of billions of weights.
    "prefill of 256 tokens": ("prefill", {"prompts": random_prompts(1, 256)}),
    "decode, 1 sequence": ("decode", {"prompts": random_prompts(1, 16), "steps": 16}),
    "decode, 8 sequences": ("decode", {"prompts": random_prompts(8, 16), "steps": 16}),
    "decode, 32 sequences": ("decode", {"prompts": random_prompts(32, 16), "steps": 16}),
}
LONG = "decode, 8 sequences at 4,096 tokens"


class Ours:
    def __init__(self, model: Any = MODEL, **options: Any) -> None:
        self.llm = jp.LLM(model, **{"kv_memory": f"{POOL_MIB}MiB", "prefix_cache": False} | options)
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
    command, pipe = [python, "-m", "experiments.benchmarks.peers", name], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def run(*job: Any) -> float:
            print(json.dumps(job), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        print(process.stdout.readline().strip())
        yield run


def race(
    rounds: int, kind: str, job: dict[str, Any], ours: dict[str, Ours], peers: dict[str, Callable]
) -> dict[str, list[float]]:
    """Each contender's seconds."""
    timers = {name: functools.partial(getattr(x, kind), **job) for name, x in ours.items()}
    timers |= {name: functools.partial(run, kind, job) for name, run in peers.items()}
    return compare(rounds, **timers)


def race_on_file(python: str, file: Path, ours: Ours, jobs: dict[str, Any], rounds: int) -> None:
    """Prints our speed over that of llama.cpp on the same file, a row for each job."""
    share = ours.llm.stats().weight_bytes / file.stat().st_size
    print(f"{file.name}: the weights take {share:.2f} times the file")
    with start_peer(python, f"llama.cpp {file}") as peer:
        for title, job in jobs.items():
            seconds = race(rounds, *job, {"ours": ours}, {"peer": peer})
            median = statistics.median(seconds["ours"])
            speed = ratio(seconds["peer"], seconds["ours"])
            print(f"| {title} | {median:.2f} s | {speed} |", flush=True)


def print_row(title: str, seconds: dict[str, list[float]]) -> None:
    seconds = seconds | {"16-bit": min((seconds[name] for name in HALVES), key=statistics.median)}
    pairs = [(F32, "default"), ("16-bit", "default"), (F32, "float")]
    pairs += [(name, "default") for name in OTHERS]
    cells = [
        ratio(seconds[peer], seconds[own]) if {peer, own} <= seconds.keys() else ""
        for peer, own in pairs
    ]
    median = statistics.median(seconds["default"])
    print(f"| {title} | {median:.2f} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has the peers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="only the jobs whose names contain this")
    arguments = parser.parse_args()

    ours = {"default": Ours(), "float": Ours(weights="float")}
    backend = ours["default"].llm.backend
    kernels = f"{backend}, {library.instruction_set()}" if backend == "native" else backend
    print(f"jaxpaged on JAX {jax.__version__}: {kernels}")
    with contextlib.ExitStack() as stack:
        peers = {
            name: stack.enter_context(start_peer(arguments.peer_python, name))
            for name in (F32, *HALVES, *OTHERS)
        }
        columns = ["Job", "Seconds", f"Over {F32}", "Over llama.cpp 16-bit", "Float, over F32"]
        columns += [f"Over {name}" for name in OTHERS]
        print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        for title, job in JOBS.items():
            if arguments.only in title:
                print_row(title, race(arguments.rounds, *job, ours, peers))
        if arguments.only in LONG:
            ours = {"default": Ours(kv_memory="800MiB", kv_dtype="float16")}  # As llama.cpp's KV.
            job = {"prompts": random_prompts(8, 4096), "steps": 32}
            halves = {name: peers[name] for name in HALVES}
            print_row(LONG, race(arguments.rounds, "decode", job, ours, halves))


if __name__ == "__main__":
    main()
