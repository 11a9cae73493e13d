"""The kernels for a CPU: C++, in src/, behind ``jax.ffi``."""

from pallas_kernels.native.calls import attention, best_pages, prep, project, project_grouped

__all__ = ["attention", "best_pages", "prep", "project", "project_grouped"]
