"""The paged KV cache, as pytrees and pure functions. Start with ``protocols.py``."""
