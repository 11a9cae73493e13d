"""Compares methods on a benchmark: its rows, running them, and the results."""
