"""Peak host memory of ``load_model``, against 1.25 times the loaded weights plus 1 GiB.

    python -m experiments.bench_loading

Each load runs in a process of its own, on random weights in a temporary folder. It needs Linux,
5 GB of disk and 7 GB of memory, and exits with 1 if a load is over its budget.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from experiments.write_gguf import write_gguf
from jaxpaged.models.decoder import Decoder
from jaxpaged.models.families import parse_config
from jaxpaged.models.weights import Shape, Weights

GIB = 2**30
SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
WIDER = {"hidden_size": 1920, "intermediate_size": 5632, "num_attention_heads": 30}
SIZES = {"SmolLM2": SMOLLM2, "10 x SmolLM2": SMOLLM2 | WIDER | {"num_key_value_heads": 10}}

# ru_maxrss would include the peak of the parent, which writes the weights.
LOAD = """
import re, sys, time, jax, jaxpaged as jp
start = time.perf_counter()
model = jp.load_model(sys.argv[1])
seconds = time.perf_counter() - start
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(sum(x.nbytes for x in jax.tree.leaves(model)), peak, seconds)
"""


def write_checkpoint(folder: Path, config: dict) -> None:
    noise = np.random.default_rng(0).normal(0, 0.02, 2**20).astype(ml_dtypes.bfloat16)
    tensors = {}

    def draw(name: str, shape: Shape) -> np.ndarray:
        tensors[f"model.{name}"] = np.resize(noise, shape)
        return tensors[f"model.{name}"]

    Decoder(parse_config(config), Weights(draw))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def measure(label: str, path: Path) -> bool:
    output = subprocess.check_output([sys.executable, "-c", LOAD, path], text=True)
    weights, peak, seconds = map(float, output.split())
    budget = 1.25 * weights + GIB
    sizes = " | ".join(f"{x / GIB:.2f}" for x in (weights, peak, budget))
    print(f"| {label} | {sizes} | {seconds:.1f} |", flush=True)
    return peak < budget


def main() -> int:
    print("| Checkpoint | Weights, GiB | Peak, GiB | Budget, GiB | Seconds |\n" + "|---" * 5 + "|")
    within = []
    for name, config in SIZES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            write_checkpoint(folder, config)
            within.append(measure(f"{name}, bfloat16 safetensors", folder))
            write_gguf(folder, folder / "model.gguf", "Q8_0")
            within.append(measure(f"{name}, Q8_0 GGUF", folder / "model.gguf"))
    return 0 if all(within) else 1


if __name__ == "__main__":
    sys.exit(main())
