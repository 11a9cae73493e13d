"""Gemma 4 12B at its real size, as a Q4_K GGUF of random weights, beside llama.cpp.

It needs 7 GB of disk and, with llama.cpp beside it, 20 GB of memory.
"""

import argparse
import itertools
import math
import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from experiments.bench_cpu import Ours, race, random_prompts, start_peer
from experiments.timing import ratio
from experiments.write_gguf import convert, save
from jaxpaged.io.checkpoint import load_config
from jaxpaged.io.gguf.source import _stored_names
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import parameter_shapes
from pallas_kernels.blocks import BlockType

CONFIG = Path(__file__).with_name("gemma4-12b.config.json")
GIB, KIND = 2**30, BlockType.Q4_K
JOBS = {  # With the tokens that each computes.
    "prefill of 32 tokens": (32, "prefill", {"prompts": random_prompts(1, 32)}),
    "decode, 1 sequence": (4, "decode", {"prompts": random_prompts(1, 4), "steps": 4}),
    "decode, 8 sequences": (16, "decode", {"prompts": random_prompts(8, 1), "steps": 2}),
}


def random_tensors(config: ModelConfig) -> Iterator[tuple[str, np.ndarray]]:
    """Weights of about 0.02 around zero. Every matrix is a view of the same blocks."""
    shapes = parameter_shapes(config)
    most = max(map(math.prod, shapes.values())) // KIND.weights
    blocks = np.random.default_rng(0).integers(256, size=(most, KIND.nbytes), dtype=np.uint8)
    blocks[:, :4] = np.float16([1e-4, 7.5e-4]).view(np.uint8)
    for name, stored in _stored_names("gemma4", config).items():
        if len(shape := shapes[name]) == 1:
            yield stored, np.ones(shape, np.float32)
        else:
            yield stored, blocks[: math.prod(shape) // KIND.weights].reshape(shape[0], -1)


def write(folder: Path) -> Path:
    shutil.copy(CONFIG, folder / "config.json")
    metadata, rope = convert(folder)
    tensors = itertools.chain(rope, random_tensors(load_config(folder)))
    save(file := folder / "gemma4-12b-Q4_K.gguf", metadata, tensors, KIND.name)
    return file


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10 / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has llama-cpp-python")
    parser.add_argument("--kv-memory", default="2GiB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file, start = write(Path(folder)), time.perf_counter()
        ours = Ours(file, kv_memory=arguments.kv_memory)
        loading, weights = time.perf_counter() - start, ours.llm.stats().weight_bytes / GIB
        print(f"a file of {file.stat().st_size / GIB:.2f} GiB loads in {loading:.0f} s")
        print(f"the weights take {weights:.2f} GiB; with the pools, the peak is {peak():.2f} GiB")
        with start_peer(arguments.peer_python, f"llama.cpp {file}") as peer:
            for title, (tokens, *job) in JOBS.items():
                seconds = race(3, *job, {"ours": ours}, {"peer": peer})
                rate = tokens / statistics.median(seconds["ours"])
                speed = ratio(seconds["peer"], seconds["ours"])
                print(f"| {title} | {rate:.1f} tokens a second | {speed} |", flush=True)
    print(f"the peak is {peak():.2f} GiB")


if __name__ == "__main__":
    main()
