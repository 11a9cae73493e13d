"""The operations in plain JAX, for whatever the compiled kernels do not take."""

from pallas_kernels.xla.attend import attention, attention_in_any_format, prefix_splits
from pallas_kernels.xla.grouped import project_grouped
from pallas_kernels.xla.matmul import project
from pallas_kernels.xla.prepare import prep, prep_in_any_format
from pallas_kernels.xla.select import best_pages

__all__ = [
    "attention",
    "attention_in_any_format",
    "best_pages",
    "prefix_splits",
    "prep",
    "prep_in_any_format",
    "project",
    "project_grouped",
]
