"""The built-in scores for ``TopTokens``. Each reads only ``Tokens``, as one of your own would."""

from jaxpaged.methods.h2o import H2O, Observed
from jaxpaged.methods.key_diff import KeyDiff
from jaxpaged.methods.key_norm import KeyNorm
from jaxpaged.methods.snapkv import SnapKV
from jaxpaged.methods.streaming_llm import Streaming
from jaxpaged.methods.tova import TOVA

__all__ = ["H2O", "TOVA", "KeyDiff", "KeyNorm", "Observed", "SnapKV", "Streaming"]
