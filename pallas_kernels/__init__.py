"""Paged attention on arrays: Pallas Mosaic GPU kernels and an XLA path behind one interface."""

from pallas_kernels.api import attention, convolve, delta_rule, prep
from pallas_kernels.formats.scaled import Code, Scaled
from pallas_kernels.operands import Layer, Norms, Packed, RopeTable, Rows, Shared, StateRows

__all__ = [
    "Code",
    "Layer",
    "Norms",
    "Packed",
    "RopeTable",
    "Rows",
    "Scaled",
    "Shared",
    "StateRows",
    "attention",
    "convolve",
    "delta_rule",
    "prep",
]
