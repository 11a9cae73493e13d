"""Runs the model, with its work padded to a few compiled shapes."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.stages import Lowered

from jaxpaged.cache.backend import choose_backend
from jaxpaged.cache.compression.reads import Reads
from jaxpaged.cache.step import StepKind
from jaxpaged.device.sharding import place
from jaxpaged.engine.compression_schedule import CompressionSchedule
from jaxpaged.engine.runner import programs
from jaxpaged.engine.runner.device_cache import DeviceCache
from jaxpaged.engine.runner.programs import Outputs
from jaxpaged.engine.runner.shapes import Shapes, bucket, padded
from jaxpaged.engine.sequence import Sequence
from jaxpaged.engine.sizing import Sizes
from jaxpaged.errors import not_finite
from jaxpaged.models.batch import Batch
from jaxpaged.models.serving.flat_model import FlatModel
from pallas_kernels.operands import Mode

# Logits come a bucket of rows at a time, each with the part of the wanted rows that it holds.
Blocks = Iterator[tuple[slice, Annotated[Array, "rows vocab"]]]


class Inputs(NamedTuple):
    """The arguments of a step's program, padded to a compiled shape."""

    batch: Batch
    kind: StepKind
    sparse_rows: Annotated[Any, "rows"] | None = None
    tentative_rows: Annotated[Any, "rows"] | None = None  # Those that end in guesses.

    def with_tokens(self, tokens: Annotated[Array, "rows"]) -> "Inputs":
        return self._replace(batch=dataclasses.replace(self.batch, tokens=tokens))


class Runner:
    """Launches programs, and returns their future results. Nothing here waits for the device."""

    def __init__(self, model: FlatModel, sizes: Sizes, schedule: CompressionSchedule) -> None:
        self._memory = memory = sizes.memory
        self.model, self.spec, self._deterministic = model, memory.spec, sizes.config.deterministic
        self.backend = choose_backend(
            sizes.config.backend, memory.spec, memory.page_size, memory.pool_format
        )
        self.shapes = Shapes.choose(sizes, self.backend)
        self._has_tentative_rows = bool(sizes.guessing_step) and memory.releases_at_any_step
        # Deterministic bits need one program for every step, whatever a context may come to need.
        fixed = self._deterministic and memory.is_compressible
        has_origins = fixed or memory.compresses
        self.cache = DeviceCache(sizes, self.backend, has_origins, has_biases=self._deterministic)
        # Steps that are often observed always are, which saves compiling them twice.
        self._decode_reads = schedule.periodic_reads
        self._mixed_reads = schedule.reads | Reads(
            queries=int(fixed or bool(schedule.keeps_queries_past)), hidden=fixed
        )

    @property
    def model(self) -> FlatModel:
        return self._model

    @model.setter
    def model(self, model: FlatModel) -> None:
        self._model = model
        self._lowered: set[Hashable] = set()  # New weights may have new dtypes.

    def inputs(self, rows: list[tuple[Sequence, list[int]]], reads: Reads) -> Inputs:
        """Returns a step that appends these tokens to each sequence, and gives ``reads``.

        Any that go beyond a sequence's pending tokens are guesses.
        """
        slots = _slots([sequence for sequence, _ in rows])
        tokens, shapes = [token for _, chunk in rows for token in chunk], self.shapes
        sparse = [x.history.is_sparse(x.num_computed) for x, _ in rows]
        is_unusual = (
            reads and _observing(reads | self._decode_reads) != _observing(self._decode_reads)
        ) or (self._memory.sparse and not all(sparse))
        if not shapes.decode or len(tokens) > len(rows) or is_unusual:
            counts, size = [len(chunk) for _, chunk in rows], bucket(shapes.tokens, len(tokens))
            tentative = [len(chunk) > sequence.num_pending for sequence, chunk in rows]
            return self.mixed_inputs(slots, tokens, counts, size, sparse, reads, tentative)
        sharing = bool(shapes.sharing) and self.cache.share_a_prefix(slots)
        size = bucket(shapes.sharing if sharing else shapes.decode, len(slots))
        return self.decode_inputs(slots, tokens, size, sharing)

    def mixed_inputs(
        self,
        slots: list[int],
        tokens: list[int],
        counts: list[int],
        size: int,
        sparse: list[bool] | None = None,
        reads: Reads = Reads(),
        tentative: list[bool] | None = None,
    ) -> Inputs:
        rows = min(size, self.shapes.rows)
        batch = Batch(_ints(slots, rows), _ints(tokens, size), _ints(counts, rows))
        mode: Mode = "invariant" if self._deterministic else "mixed"
        kind = StepKind(mode, preallocated=True, **_observing(reads | self._mixed_reads))
        return Inputs(
            batch,
            kind,
            _flags(sparse, rows) if self._memory.sparse else None,
            _flags(tentative, rows) if self._has_tentative_rows else None,
        )

    def decode_inputs(
        self, slots: list[int], tokens: list[int], size: int, sharing: bool
    ) -> Inputs:
        # On the device, as they must be when the step is repeated on the tokens that it drew.
        fields: Any = (self.place(_ints(x, size)) for x in (slots, tokens, [1] * len(slots)))
        batch = Batch(*fields)
        apart = bool(self.shapes.sharing) and not sharing
        kind = StepKind(
            "decode", preallocated=True, no_shared_prefix=apart, **_observing(self._decode_reads)
        )
        return Inputs(batch, kind, self._memory.sparse and np.ones(size, bool))

    def lower_if_new(self, inputs: Inputs) -> Lowered | None:
        """Returns the step's program, traced and lowered, if its shape is new, and else None."""
        shape = inputs.kind, len(inputs.batch.tokens), self.cache.has_origins, self.cache.has_biases
        if shape in self._lowered:
            return None
        self.model.check_unchanged()
        lowered = _program(inputs).lower(self.model, self.cache.allocate(), *inputs)
        self._lowered.add(shape)
        return lowered

    def copy_shared_tails(self, sequences: list[Sequence], always: bool = False) -> None:
        """Copies shared last pages before a write. Few steps need it, so it runs apart."""
        slots, rows = _slots(sequences), self.shapes.rows
        if always or any(
            self.cache.may_copy_tail(group, slot, sequence.num_computed)
            for slot, sequence in zip(slots, sequences, strict=True)
            for group in self.spec.groups
        ):
            active = np.arange(rows) < len(slots)
            self.cache.replace(programs.copy_on_write(self.cache.kv, _ints(slots, rows), active))

    def run(self, inputs: Inputs) -> Outputs:
        kv, counts, outputs = _program(inputs)(self.model, self.cache.kv, *inputs)
        self.cache.replace(kv, counts)
        return outputs

    def confirm(self, sequences: list[Sequence], always: bool = False) -> None:
        """Lets the windows of sequences that had guesses move on, now that their lengths stand."""
        if self._has_tentative_rows and (sequences or always):
            self.cache.confirm(_slots(sequences))

    def hidden_at(self, outputs: Outputs, place: int) -> Annotated[Array, "1 hidden"]:
        return programs.take(outputs.hidden, _ints([place], 1))

    def logits_at(self, outputs: Outputs, places: list[int]) -> Blocks:
        """Yields the logits after these tokens of a step, running the head if need be."""
        if outputs.logits is not None:
            return self.rows_at(outputs.logits, places)
        return ((part, self._head(x)) for part, x in self.rows_at(outputs.hidden, places))

    def rows_at(self, array: Annotated[Array, "rows width"], places: list[int]) -> Blocks:
        """Yields these rows of an array, padded as logits are."""
        for part, size in self._head_buckets(len(places)):
            rows = np.array(_repeating_last(places[part], size), np.int32)
            yield part, programs.take(array, rows)

    def logits_after(self, hidden: list[Any]) -> Blocks:
        """Yields the logits that follow results of ``hidden_at``."""
        for part, size in self._head_buckets(len(hidden)):
            yield part, self._head(programs.stack(_repeating_last(hidden[part], size)))

    def overflow(self, what: str) -> RuntimeError:
        return not_finite(what, self.model.dtype, self._memory.pool_format.name)

    def place(self, array: np.ndarray) -> Array:
        """Puts an array where a program's result would be, so that ``jit`` treats the two alike."""
        weight = self.model.leaves[0]
        if self.spec.mesh is None and getattr(weight, "committed", False):
            return jax.device_put(array, weight.sharding)
        return place(array, self.spec.mesh)

    def _head(self, hidden: Array) -> Array:
        return programs.head(self.model, hidden, self.backend)

    def _head_buckets(self, count: int) -> Iterator[tuple[slice, int]]:
        most = self.shapes.head[-1]
        for start in range(0, count, most):
            rows = min(most, count - start)
            yield slice(start, start + rows), bucket(self.shapes.head, rows)


def are_finite(logits: Annotated[np.ndarray, "vocab"]) -> bool:
    """Returns whether logits are usable. Some may be -inf, with which a model rules tokens out."""
    return bool(np.isfinite(logits.max()))


def _observing(reads: Reads) -> dict[str, bool]:
    """Returns the fields of ``StepKind`` under which a step gives what these reads need."""
    return {"observed": bool(reads), "observes_hidden": reads.needs_hidden}


def _program(inputs: Inputs) -> Any:
    return programs.decode if inputs.kind.mode == "decode" else programs.forward


def _slots(sequences: list[Sequence]) -> list[int]:
    return [sequence.slot for sequence in sequences if sequence.slot is not None]


def _repeating_last(rows: list[Any], size: int) -> list[Any]:
    """Pads a list with its last item, which the native matmul computes only once."""
    return rows + rows[-1:] * (size - len(rows))


def _flags(values: list[bool] | None, size: int) -> np.ndarray:
    return padded(np.array(values or [], bool), size)


def _ints(values: list[int], size: int) -> Any:
    return padded(np.array(values, np.int32), size)
