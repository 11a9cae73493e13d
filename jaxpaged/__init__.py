"""Paged attention for JAX research: page tables and KV pools as pure pytrees."""

from jaxpaged.batch import Batch
from jaxpaged.cache.dense import DenseKV
from jaxpaged.cache.lossy import SinkWindow, TopPages
from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.pages import Pages
from jaxpaged.cache.retention import KeepAll, KeepWindow, Retention
from jaxpaged.cache.spec import KVSpec, LayerSpec, Rope
from jaxpaged.cache.status import Status
from jaxpaged.engine.context import Context
from jaxpaged.engine.llm import LLM
from jaxpaged.engine.outputs import CompletionOutput, RequestOutput
from jaxpaged.errors import CheckpointError, OutOfPages
from jaxpaged.forward import step
from jaxpaged.io.checkpoint import load_model
from jaxpaged.io.saved_model import save_model
from jaxpaged.models.decoder import init_model
from jaxpaged.params import SamplingParams
from jaxpaged.sampling import sample
from jaxpaged.training import logprobs

__all__ = [
    "LLM",
    "Batch",
    "CheckpointError",
    "CompletionOutput",
    "Context",
    "DenseKV",
    "KVSpec",
    "KeepAll",
    "KeepWindow",
    "LayerSpec",
    "OutOfPages",
    "PagedKV",
    "Pages",
    "RequestOutput",
    "Retention",
    "Rope",
    "SamplingParams",
    "SinkWindow",
    "Status",
    "TopPages",
    "init_model",
    "load_model",
    "logprobs",
    "sample",
    "save_model",
    "step",
]
