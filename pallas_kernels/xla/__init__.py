"""Prep and attention in plain JAX, for CPUs and for whatever the Pallas kernels do not take."""

from pallas_kernels.xla.attend import attention
from pallas_kernels.xla.prepare import prep

__all__ = ["attention", "prep"]
