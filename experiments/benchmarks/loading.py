"""Peak host memory of ``load_model``, against 1.15 times the loaded weights plus 1 GiB.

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

from experiments.tools.write_gguf import write_gguf
from jaxpaged.models.decoder import parameter_shapes
from jaxpaged.models.families import parse_config
from jaxpaged.models.weights.forms import WeightForm

GIB = 2**30
TEN_TIMES_SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 1920,
    "intermediate_size": 5632,
    "num_hidden_layers": 30,
    "num_attention_heads": 30,
    "num_key_value_heads": 10,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}

# ru_maxrss would include the peak of the parent, which writes the weights.
LOAD = """
import re, sys, time, jax, jaxpaged as jp
start = time.perf_counter()
model = jp.load_model(sys.argv[1], weights=sys.argv[2])
seconds = time.perf_counter() - start
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(sum(x.nbytes for x in jax.tree.leaves(model)), peak, seconds)
"""


def write_checkpoint(folder: Path, config: dict) -> None:
    noise = np.random.default_rng(0).normal(0, 0.02, 2**20).astype(ml_dtypes.bfloat16)
    shapes = parameter_shapes(parse_config(config))
    tensors = {f"model.{name}": np.resize(noise, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def measure(label: str, path: Path, form: str) -> bool:
    output = subprocess.check_output([sys.executable, "-c", LOAD, path, form], text=True)
    weights, peak, seconds = map(float, output.split())
    budget = 1.15 * weights + GIB
    sizes = " | ".join(f"{x / GIB:.2f}" for x in (weights, peak, budget))
    print(f"| {label} | {form} | {sizes} | {seconds:.1f} |", flush=True)
    return peak < budget


def main() -> int:
    print("| Checkpoint | Form | Weights, GiB | Peak, GiB | Budget, GiB | Seconds |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        write_checkpoint(folder := Path(temporary), TEN_TIMES_SMOLLM2)
        write_gguf(folder, file := folder / "model.gguf", "Q8_0")
        within = [measure("bfloat16 safetensors", folder, form.value) for form in WeightForm]
        within.append(measure(f"Q8_0 GGUF of {file.stat().st_size / GIB:.2f} GiB", file, "stored"))
    return 0 if all(within) else 1


if __name__ == "__main__":
    sys.exit(main())
