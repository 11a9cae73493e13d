"""The layers that mix information between tokens, and so use the cache."""
