"""Gemma 4 12B as a Q4_K GGUF of random weights: its load, its memory and its speed.

Whole, it needs 7 GB of disk and, with llama.cpp beside it, 20 GB of memory.
"""

import argparse
import itertools
import json
import math
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from experiments.benchmarks.cpu import LARGE_JOBS, Ours, race_on_file, random_prompts
from experiments.tools.write_gguf import convert, save
from jaxpaged.io.checkpoint import load_config
from jaxpaged.io.gguf.source import _stored_names
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import parameter_shapes
from pallas_kernels.formats.blocks import BlockType

CONFIG = Path(__file__).parents[1] / "gemma4-12b.config.json"
GIB, KIND = 2**30, BlockType.Q4_K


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


def write(folder: Path, layers: int) -> Path:
    config = json.loads(CONFIG.read_text())
    config |= {"num_hidden_layers": layers, "layer_types": config["layer_types"][:layers]}
    (folder / "config.json").write_text(json.dumps(config))
    metadata, rope = convert(folder)
    tensors = itertools.chain(rope, random_tensors(load_config(folder)))
    save(file := folder / "gemma4-12b-Q4_K.gguf", metadata, tensors, KIND.name)
    return file


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10 / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="a Python that has llama-cpp-python, to time beside")
    parser.add_argument("--layers", type=int, default=48, help="only the first so many")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kv-memory", default="2GiB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file, start = write(Path(folder), arguments.layers), time.perf_counter()
        ours = Ours(file, kv_memory=arguments.kv_memory)
        loading, weights = time.perf_counter() - start, ours.llm.stats().weight_bytes / GIB
        print(f"a file of {file.stat().st_size / GIB:.2f} GiB loads in {loading:.0f} s")
        print(f"the weights take {weights:.2f} GiB; with the pools, the peak is {peak():.2f} GiB")
        if arguments.peer_python:
            race_on_file(arguments.peer_python, file, ours, LARGE_JOBS, arguments.rounds)
        else:
            ours.fork(random_prompts(1, 32), steps=4, samples=8)
    print(f"the peak is {peak():.2f} GiB")


if __name__ == "__main__":
    main()
