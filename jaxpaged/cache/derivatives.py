"""Makes a derivative that paged attention lacks raise an error that names ``forward``.

Neither function changes a program that is not differentiated.
"""

from typing import Any, NoReturn

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _refuse(*_: Any) -> NoReturn:
    raise ValueError(
        "attention over pages cannot be differentiated this way, so neither can jp.step: use "
        "jp.forward or jp.logprobs, which take a cache as past=, such as from ctx.past()"
    )


@jax.custom_jvp
def without_derivative(operands: Any) -> Any:
    """Returns the operands of a kernel that has no derivative in either mode."""
    return operands


without_derivative.defjvp(_refuse)


@jax.custom_jvp
def without_gradient(result: Array) -> Array:
    """Returns the result of a loop on data, through which ``jvp`` works and ``grad`` cannot."""
    return result


# The identity on tangents. Only reverse mode transposes it, and does so before it meets the loop.
_forward_only = Primitive("forward_only")
_forward_only.def_impl(lambda x: x)
_forward_only.def_abstract_eval(lambda x: x)
mlir.register_lowering(_forward_only, lambda _, x: [x])
batching.defvectorized(_forward_only)
ad.deflinear2(_forward_only, _refuse)
without_gradient.defjvps(lambda tangent, *_: _forward_only.bind(tangent))
