"""Attention with no pages: a dense cache to check results against, and none for training."""
