"""The model and the text that an ablation studies."""

import contextlib
import functools
import random
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from flax import nnx

import jaxpaged as jp

RANDOM = "random-gemma4"
RANDOM_CONFIG = {
    "model_type": "gemma4_unified_text",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "global_head_dim": 64,
}
CHUNK = 64  # Also the lossy policies' interval. Lengths that it divides need one prefill shape.


class Subject:
    def __init__(self, name: str, seed: int, text_file: Path | None = None) -> None:
        self.name = str(Path(name).resolve()) if name != RANDOM and Path(name).exists() else name
        self.seed = seed
        manual = (" ".join(topic.split()) for topic in dict.fromkeys(topics.values()))
        self.text = text_file.read_text(encoding="utf-8-sig") if text_file else " ".join(manual)
        if not self.text:
            raise ValueError(f"{text_file} is empty")

    @property
    def label(self) -> str:
        return "a small Gemma 4 with random weights" if self.name == RANDOM else self.name

    @functools.cached_property
    def model(self) -> nnx.Module:
        return self.load()

    def load(self, **overrides: Any) -> nnx.Module:
        if self.name == RANDOM:
            return jp.init_model(RANDOM_CONFIG | overrides, self.seed)
        return jp.load_model(self.name, overrides=overrides)

    def fingerprint(self) -> str:
        """Identifies what the model computes, and how it reads text."""
        with contextlib.closing(self.llm(CHUNK, copy_weights=False)) as llm:
            return f"{llm.fingerprint[:16]} {llm.tokenizer}"

    @property
    def has_window(self) -> bool:
        return any(layer.window for layer in self.model.kv_spec.layers)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Returns ids, or bytes if the model has no tokenizer."""
        if tokenizer := self.model.text.tokenizer:
            return tokenizer.encode(text, add_special_tokens)
        return [byte % self.model.kv_spec.vocab_size for byte in text.encode()]

    def tokens(self, length: int) -> list[int]:
        """The text from a place that the seed picks, going round at its end."""
        start = random.Random(self.seed).randrange(len(self.text))
        tokens = self.encode(self.text[start:] + self.text[:start], add_special_tokens=True)
        if not 0 < length <= len(tokens):
            raise ValueError(f"length is {length:,}, but the text has {len(tokens):,} tokens")
        return tokens[:length]

    def llm(
        self, length: int, *, window: int = 0, page_size: int = 16, seqs: int = 1, **options: Any
    ) -> jp.LLM:
        """Has room for two texts of `length` and their replies. Window 0 is the model's own."""
        model = self.load(sliding_window=window) if window else self.model
        defaults = {
            "page_size": page_size,
            "num_pages": 2 * (length + 2 * CHUNK * seqs) // page_size,
            "max_len": min(length + 2 * CHUNK, model.kv_spec.max_positions),
            "max_seqs": seqs,
            "max_contexts": 32,
            "chunk_size": CHUNK,
            "prefix_cache": False,
        }
        return jp.LLM(model, **defaults | options)
