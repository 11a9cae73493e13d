"""A user's function as it was at one moment.

A function may read closures, globals and attributes, which its user goes on changing. JAX looks a
compiled function up by identity, and so would miss those changes, while a later call would see
them. Tracing it once, into a program and copies of its arrays, settles both.
"""

import copy
import dataclasses
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclasses.dataclass(frozen=True)
class _Program:
    """A jaxpr, which is equal for two functions that do the same with their inputs."""

    digest: str
    outputs: Any  # Their tree.
    portable_digest: str  # Another process gets it too, as it does not tell callbacks apart.
    callbacks: list[Any] = dataclasses.field(compare=False)  # Python, which it does not hold still.
    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    results: Any = dataclasses.field(compare=False, repr=False)  # Their shapes and dtypes.

    @property
    def calls_back(self) -> bool:
        return bool(self.callbacks)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A function as a program and its arrays. Call it on the shapes that it was traced for.

    Its arrays are leaves, so under ``jit`` new values of them compile nothing.
    """

    arrays: list[Any]
    program: _Program = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[..., Any], *examples: Any) -> "Traced":
        """Traces a function on ``examples``: pytrees of arrays, or of shapes and dtypes."""
        # Through a new function, of which JAX has no earlier trace.
        closed, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*examples)
        jaxpr = ClosedJaxpr(closed.jaxpr, [None] * len(closed.consts)).jaxpr
        # The text leaves out the arrays of an inner `jit`, and which functions are called back.
        parts = list(_nested(jaxpr))
        arrays = [x for part in parts[1:] for x in getattr(part, "consts", ())]
        arrays += [x for part in parts for x in _own_literals(part)]
        callbacks = [x.params["callback"] for y in parts for x in y.eqns if "callback" in x.params]
        called, text = [getattr(x, "callback_func", x) for x in callbacks], str(jaxpr)
        digest = _digest(f"{text} {list(map(id, called))}", arrays)
        portable = _digest(_ADDRESS.sub("", text), arrays) if called else digest
        program = _Program(digest, jax.tree.structure(shapes), portable, called, jaxpr, shapes)
        return cls([_copy(x) for x in closed.consts], program)

    @property
    def results(self) -> Any:
        """The shapes and dtypes that it returns."""
        return self.program.results

    def __call__(self, *arguments: Any) -> Any:
        outputs = jax.core.eval_jaxpr(self.program.jaxpr, self.arrays, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.program.outputs, outputs)

    @jax.jit
    def run(self, *arguments: Any) -> Any:
        """Calls it as one compiled program, which equal functions share."""
        return self(*arguments)

    def digest(self) -> str:
        """Returns a digest of its program and its arrays."""
        return _digest(self.program.digest, self.arrays)

    def portable_digest(self) -> str:
        """Does what ``digest`` does, but leaves out which functions it calls back."""
        return _digest(self.program.portable_digest, self.arrays)


def _copy(array: Any) -> Any:
    """Copies an array to the host, where no step can donate it and any mesh can read it."""
    if isinstance(array, jax.core.Tracer):
        return array
    return array.copy() if _is_key(array) else np.array(array)


def _nested(jaxpr: Any) -> Iterator[Any]:
    """Yields a jaxpr, and those of its loops, branches and inner ``jit`` calls."""
    yield jaxpr
    for equation in jaxpr.eqns:
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    yield from _nested(inner)


def _own_literals(jaxpr: Any) -> Iterator[Any]:
    """Gives a program copies of the NumPy scalars that stand in it, and yields them."""
    outputs = getattr(jaxpr, "jaxpr", jaxpr).outvars
    for operand in itertools.chain(outputs, *(x.invars for x in jaxpr.eqns)):
        if isinstance(operand, Literal):
            operand.val = copy.deepcopy(operand.val)
            yield operand.val


def _digest(text: str, arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256(text.encode())
    for array in arrays:
        digest.update(np.asarray(jax.random.key_data(array) if _is_key(array) else array).tobytes())
    return digest.hexdigest()


def _is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
