"""Checks of the kernels' operands, and of their results against a reference."""
