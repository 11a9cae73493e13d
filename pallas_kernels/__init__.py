"""Paged attention on arrays: Pallas Mosaic GPU kernels and an XLA path behind one interface."""

from pallas_kernels.api import attention, prep
from pallas_kernels.formats.scaled import Code, Scaled
from pallas_kernels.operands import Layer, Norms, Packed, RopeTable, Rows, Shared

__all__ = [
    "Code",
    "Layer",
    "Norms",
    "Packed",
    "RopeTable",
    "Rows",
    "Scaled",
    "Shared",
    "attention",
    "prep",
]
