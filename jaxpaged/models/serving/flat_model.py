"""A model as a list of arrays, which is quick to pass to a compiled program."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxpaged.device.dtypes import is_float
from jaxpaged.models.computation import Program, is_as_built, program_of, sample_run
from jaxpaged.models.forward import Model
from jaxpaged.models.relayout import matrix_names
from jaxpaged.models.weights.forms import WeightForm
from jaxpaged.models.weights.sources import with_weights
from pallas_kernels.formats.blocks import is_quantised
from pallas_kernels.xla.dequantize import dequantize


class _Structure:
    """A model's tree and program, hashed once. Walking a Flax module costs milliseconds a call.

    Steps are looked up by it, and one tree may compute two things if its code reads a global.
    """

    def __init__(self, tree: Any, program: Program | None) -> None:
        self.tree, self.program, self._hash = tree, program, hash((tree, program))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, _Structure)
            and (self.program, self.tree) == (other.program, other.tree)
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatModel:
    """A model's arrays, with all else about it static under ``jit``."""

    leaves: list[Array]
    structure: _Structure = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})  # Of the activations.
    form: WeightForm = dataclasses.field(metadata={"static": True})
    # Each set of names that were one variable in the module, which a tree cannot express.
    ties: tuple[tuple[str, ...], ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def of(cls, model: Model, dtype: np.dtype, form: WeightForm) -> "FlatModel":
        leaves, tree = jax.tree.flatten(model)
        flat = cls(leaves=leaves, structure=_Structure(tree, None), dtype=dtype, form=form)
        if is_as_built(model):
            return flat
        return dataclasses.replace(flat, structure=_Structure(tree, flat._trace()))

    @property
    def program(self) -> Program | None:
        """The digest of its traced program, or None for an unmodified built-in model."""
        return self.structure.program

    def check_unchanged(self) -> None:
        """Raises if the model's code reads something that has changed since it was taken."""
        if self.program is None or (now := self._trace()) == self.program:
            return
        if now == self._trace():  # A model that never traces alike cannot be checked.
            raise RuntimeError(
                "something that this model's code reads has changed since the LLM took it: "
                "call update_weights(model) to serve it as it is now"
            )

    def _trace(self) -> Program:
        return program_of(lambda flat: sample_run(flat.runnable()), self)

    def build(self) -> Any:
        """Returns the module, with its matrices as they are held."""
        return jax.tree.unflatten(self.structure.tree, self.leaves)

    def runnable(self) -> Any:
        """Returns the module for a step. A user's own model gets its blocks dequantized."""
        module = self.build()
        if not self.form.quantises or matrix_names(module):
            return module
        return with_weights(
            module, lambda _, x: dequantize(x, self.dtype) if is_quantised(x) else x
        )

    @property
    def nbytes(self) -> int:
        """The memory that the weights take as they are held."""
        return sum(leaf.nbytes for leaf in self.leaves)

    def float_bytes(self) -> int:
        """Returns the memory that the weights would take in ``dtype``."""
        return sum(
            x.size * self.dtype.itemsize if is_quantised(x) or is_float(x) else x.nbytes
            for x in jax.tree.leaves(self.build(), is_quantised)
        )
