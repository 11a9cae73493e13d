"""The operations in plain JAX, which run on any device and define what the others compute."""

from functools import partial

from pallas_kernels.operands import Kernels
from pallas_kernels.xla.attend import attention, attention_in_any_format
from pallas_kernels.xla.matmul import project, project_grouped
from pallas_kernels.xla.prepare import prep, prep_in_any_format
from pallas_kernels.xla.recurrent import convolve, delta_rule
from pallas_kernels.xla.select import best_pages

__all__ = ["attention_in_any_format", "kernels", "prep_in_any_format"]


def kernels(on_cpu: bool) -> Kernels:
    return Kernels(
        prep=prep,
        attention=attention,
        best_pages=best_pages,
        project=partial(project, on_cpu=on_cpu),
        project_grouped=partial(project_grouped, on_cpu=on_cpu),
        convolve=convolve,
        delta_rule=delta_rule,
    )
