"""What a model computes, for a model whose config and weights do not say it."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxpaged.cache.reference.uncached import Uncached
from jaxpaged.models.decoder import Decoder, parameter_shapes
from jaxpaged.models.forward import Model
from jaxpaged.models.weights.sources import Weights, named_weights, with_weights
from jaxpaged.traced import Traced
from pallas_kernels.formats.blocks import is_quantised

SAMPLE_TOKENS = 32


class Program(NamedTuple):
    digest: str
    calls_back: bool  # If it calls into Python, its digest holds only in this process.


def as_built(model: Any) -> Decoder | None:
    """Returns the plain model of this one's config and weights, or None if there is none."""
    if not isinstance(model, Decoder):
        return None
    weights = named_weights(model)
    if weights.keys() != parameter_shapes(model.config).keys():
        return None
    source = Weights(lambda name, _: weights[name], form=model.form, dtype=model.dtype.name)
    return Decoder(model.config, source, model.text)


def is_as_built(model: Any) -> bool:
    """Returns whether it is of a built-in family, with no layer, class or attribute changed."""
    if (plain := as_built(model)) is None:
        return False
    trees: list[Any] = [jax.tree.structure(x, is_quantised) for x in (plain, model)]
    return trees[0] == trees[1] and not _has_patched_class(model)


def _has_patched_class(model: Any) -> bool:
    classes = {type(x) for _, x in nnx.iter_graph(model) if isinstance(x, nnx.Module)}
    return any(
        inspect.isfunction(method) and not method.__globals__["__name__"].startswith("jaxpaged.")
        for cls in classes
        if cls.__module__.startswith("jaxpaged.")
        for method in vars(cls).values()
    )


def computes_as_built(model: Any) -> bool:
    """Returns whether it traces to the program that its config and weights give."""
    if is_as_built(model):
        return True
    if (plain := as_built(model)) is None:
        return False

    def program(module: Any) -> Program:
        return program_of(lambda x: sample_run(with_weights(module, x.get)), named_weights(plain))

    return not _has_patched_class(model) and program(model) == program(plain)


def program_of(run: Callable[[Any], Any], weights: Any) -> Program:
    """Traces ``run`` on weights of these shapes, and returns the program's digest."""
    try:
        traced = Traced.of(run, weights)
    except Exception as error:  # Its first step raises the same, and fails only that request.
        return Program(f"untraceable: {type(error).__name__}", calls_back=False)
    return Program(traced.digest(), traced.program.calls_back)


def sample_run(model: Model) -> tuple[Annotated[Array, "tokens"], Annotated[Array, "1 vocab"]]:
    """Runs fixed tokens, and returns a number for each hidden state, and the last logits.

    Saved contexts store those numbers, so they must mean the same for ever.
    """
    spec = model.kv_spec
    count = min(SAMPLE_TOKENS, spec.max_positions)
    tokens = jnp.arange(1, count + 1) * 7_919 % spec.vocab_size
    hidden, _ = model(tokens, Uncached.begin(spec, 1, count))
    direction = np.random.RandomState(0).standard_normal(hidden.shape[1]).astype(np.float32)
    return (hidden.astype(jnp.float32) * direction).sum(axis=1), model.logits(hidden[-1:])
