"""A custom call has no derivative and no batching rule, so it borrows those of its XLA twin."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero


def with_rules_of(twin: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
    """``call``, which gives way to ``twin`` under ``grad``, ``jvp`` and ``vmap``."""
    batchable = custom_vmap(call)

    @batchable.def_vmap
    def batch(size: int, batched: list[Any], *operands: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda x: 0 if x else None, tuple(batched))
        results = jax.vmap(twin, axes, axis_size=size)(*operands)
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda *operands: batchable(*operands))

    def differentiate(operands: Any, tangents: Any) -> tuple[Any, Any]:
        # Only what varies is followed, or each fixed matrix would get a tangent of its own size.
        (leaves, tree), tangents = jax.tree.flatten(operands), jax.tree.leaves(tangents)
        varying = [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]

        def of_varying(*values: Any) -> Any:
            changed = dict(zip(varying, values, strict=True))
            return twin(
                *jax.tree.unflatten(tree, [changed.get(i, x) for i, x in enumerate(leaves)])
            )

        return jax.jvp(of_varying, [leaves[i] for i in varying], [tangents[i] for i in varying])

    differentiable.defjvp(differentiate, symbolic_zeros=True)
    return differentiable
