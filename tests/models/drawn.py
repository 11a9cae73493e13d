"""Checkpoints that are drawn from their tensors' names and shapes, so that none is stored.

tests/data/make_drawn.py runs transformers on the same files, so this needs only NumPy.
"""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file

# RandomState, unlike a Generator, gives the same numbers in every version of NumPy.
TOKENS = np.random.RandomState(0).randint(3, 128, 80).astype(np.int32)


def draw(name, shape):
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith("_blocks"):
        return rng.randint(0, 256, shape).astype(np.uint8)
    if name.endswith("_scales"):  # MXFP4's exponents, from 2 ** -7 to 2 ** -3.
        return rng.randint(120, 125, shape).astype(np.uint8)
    if name.endswith("A_log"):  # Slow decays, so that early tokens still count at the end.
        values = rng.uniform(-5, -1, shape)
    elif name.endswith("bias"):
        values = rng.normal(0, 0.2, shape)
    elif len(shape) < 2:  # The signs keep a tied head from echoing its input.
        values = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
    else:
        values = rng.normal(0, max(shape[-1], 1) ** -0.5, shape)
    return values.astype(np.float32)


def write_drawn(folder, config, shapes, shards=2):
    """Writes the checkpoint, with neighbouring tensors in different shards."""
    folder.mkdir(exist_ok=True)
    places = {name: f"{i % shards}.safetensors" for i, name in enumerate(sorted(shapes))}
    for file in set(places.values()):
        save_file({k: draw(k, x) for k, x in shapes.items() if places[k] == file}, folder / file)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_drawn_adapter(folder, config, shapes):
    folder.mkdir(exist_ok=True)
    save_file({k: draw(k, x) for k, x in shapes.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def summary(logits):
    """One logit of each position, which walks through the vocabulary."""
    return logits[np.arange(len(logits)), np.arange(len(logits))]
