"""The sources of guesses for ``LLM(speculate=...)``."""
