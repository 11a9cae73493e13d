"""Ways to keep or read less of the cache, with a file for each paper. Nothing below imports these.

A method is a line here, which lets a save find it by name, and one in ``jaxpaged/__init__.pyi``.
A score is a line in ``jaxpaged/scores.py``.
"""

from jaxpaged.methods.chain import Chain
from jaxpaged.methods.quest import Quest
from jaxpaged.methods.streaming_llm import SinkWindow
from jaxpaged.methods.threshold import Threshold
from jaxpaged.methods.top_pages import TopPages
from jaxpaged.methods.top_tokens import TopTokens
from jaxpaged.methods.transform import Transform

__all__ = ["Chain", "Quest", "SinkWindow", "Threshold", "TopPages", "TopTokens", "Transform"]
