"""Where a model that the first release pickled looks for its tokenizer's class."""

from jaxpaged.text.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
