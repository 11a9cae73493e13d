"""Prep and attention in plain JAX, for CPUs and for whatever the Pallas kernels do not take."""

from pallas_kernels.xla.attend import attention, prefix_splits
from pallas_kernels.xla.prepare import prep

__all__ = ["attention", "prefix_splits", "prep"]
