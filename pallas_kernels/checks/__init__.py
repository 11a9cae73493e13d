"""Checks of the kernels' results against a reference."""
