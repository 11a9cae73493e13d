"""What is timed: the full sizes for a card, and tiny ones for a CPU."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from pallas_kernels.operands import Backend

GEMMA = json.loads((Path(__file__).parents[2] / "gemma4-12b.config.json").read_text())
PAGE = 16


class Heads(NamedTuple):
    q: int
    kv: int
    dim: int


class Batch(NamedTuple):
    seqs: int
    length: int  # Whole pages, the new tokens included.
    new: int = 1
    shared: int = 0  # The first tokens, whose pages are the same in every sequence.


class Sizes(NamedTuple):
    backend: Backend = "pallas"
    heads: tuple[Heads, ...] = (Heads(16, 8, 256), Heads(16, 1, 512))  # Gemma's sliding and global.
    decode: Batch = Batch(32, 8192)
    prefill: Batch = Batch(1, 8192, new=8192)
    cascade: Batch = Batch(64, 32768 + 64, shared=32768)
    layers: int = 4  # Sets of inputs that one launch goes through, so that the L2 cannot hold them.
    copy_bytes: int = 2**30
    matmul: int = 8192
    rounds: int = 7
    round_seconds: float = 0.05
    model_backend: Backend = "pallas"
    config: dict[str, Any] = GEMMA
    model_seqs: tuple[int, ...] = (1, 16)
    context: int = 2048
    steps: int = 128


_TINY = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "sliding_window": 16}
_TINY |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32, "global_head_dim": 64}

FULL = Sizes()
SMALL = Sizes(
    backend="interpret",
    heads=(Heads(2, 1, 32),),
    decode=Batch(2, 64),
    prefill=Batch(1, 32, new=32),
    cascade=Batch(2, 144, shared=128),
    layers=1,
    copy_bytes=2**20,
    matmul=128,
    rounds=2,
    round_seconds=0,
    model_backend="xla",  # The interpreter would take minutes.
    config=GEMMA | _TINY | {"num_hidden_layers": 2, "layer_types": GEMMA["layer_types"][4:6]},
    model_seqs=(2,),
    context=24,
    steps=4,
)
