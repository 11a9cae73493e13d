"""What a sweep must know of a model to check its input. It needs no weights."""

import dataclasses
import os
from typing import Any

from jaxpaged.api.llm import LLM, client_of
from jaxpaged.cache.config import CacheConfig
from jaxpaged.cache.spec import KVSpec
from jaxpaged.engine import EngineConfig, Sizes, checkpoint_options
from jaxpaged.io.checkpoint import open_checkpoint
from jaxpaged.text.tokenizer import Tokenizer


class ModelFacts:
    """A model's layers and tokenizer, with the settings of the ``LLM`` that serves it."""

    def __init__(self, spec: KVSpec, tokenizer: Tokenizer | None, config: EngineConfig) -> None:
        if tokenizer is None:
            raise ValueError("a sweep's rows are text, so it needs a model with a tokenizer")
        self.spec, self.tokenizer, self.config = spec, tokenizer, config
        self.max_len = Sizes.requested(spec, config).max_len
        cache = self.cache_under()
        if cache.method or cache.sparse or any(x.interval for x in cache.policies.values()):
            raise ValueError(
                "a sweep compares methods with the full cache, so its engine cannot have a lossy "
                "retention or sparse attention: give that as one of the methods"
            )

    @classmethod
    def of(cls, llm: LLM) -> "ModelFacts":
        engine = client_of(llm).inputs.engine
        return cls(engine.spec, llm.tokenizer, engine.sizes.config)

    @classmethod
    def read(cls, model: str | os.PathLike[str], config: EngineConfig) -> "ModelFacts":
        checkpoint = open_checkpoint(model, **checkpoint_options(config))
        return cls(checkpoint.config.kv_spec, checkpoint.text().tokenizer, config)

    def cache_under(self, **settings: Any) -> CacheConfig:
        """Returns the cache that these settings of ``LLM`` give. Raises if they do not suit it."""
        return Sizes.requested(self.spec, dataclasses.replace(self.config, **settings)).memory

    def check_length(self, length: int) -> None:
        if length > self.max_len:
            raise ValueError(f"the length is {length:,}, but {self.length_limit}: lower the length")

    @property
    def length_limit(self) -> str:
        """Says what ``max_len`` is, for a message."""
        if self.max_len < self.spec.max_positions:
            return f"max_len is {self.max_len:,}"
        return f"the model knows {self.max_len:,} positions"
