"""Ways to keep or read less of the cache, with a file for each paper. Nothing below imports these.

A method is a line here, which lets a save find it by name, and one in ``jaxpaged/__init__.pyi``.
A score is a line in ``jaxpaged/scores.py``.
"""

from jaxpaged.methods.quest import Quest
from jaxpaged.methods.streaming_llm import SinkWindow
from jaxpaged.methods.top_pages import TopPages
from jaxpaged.methods.top_tokens import TopTokens

__all__ = ["Quest", "SinkWindow", "TopPages", "TopTokens"]
