"""The built-in scores for ``TopTokens``. Each uses only public names, as one of your own would."""

from jaxpaged.methods.critical_kv import CriticalKV
from jaxpaged.methods.expected_attention import ExpectedAttention
from jaxpaged.methods.h2o import H2O, Observed
from jaxpaged.methods.key_diff import KeyDiff
from jaxpaged.methods.key_norm import KeyNorm
from jaxpaged.methods.kvzip import KVzip
from jaxpaged.methods.snapkv import SnapKV
from jaxpaged.methods.streaming_llm import Streaming
from jaxpaged.methods.tova import TOVA

__all__ = [
    "H2O",
    "TOVA",
    "CriticalKV",
    "ExpectedAttention",
    "KVzip",
    "KeyDiff",
    "KeyNorm",
    "Observed",
    "SnapKV",
    "Streaming",
]
