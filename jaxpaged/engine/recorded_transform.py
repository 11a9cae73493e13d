"""Keeps a context's transform as it was when it was made, for whenever it is replayed."""

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpaged.cache.compression.transform import call_transform, check_transform
from jaxpaged.cache.protocols import ByHead, KeysValues, TransformFunction
from jaxpaged.traced import Traced


class _Record(NamedTuple):
    """A transform of one layer: its program or, if JAX cannot trace it, its results."""

    size: int  # Tokens.
    program: Traced | None
    results: KeysValues | None
    weights: Hashable  # Those that the results are valid for.


class RecordedTransform:
    """Reads the user's function when it first meets a layer. Each replay uses that record."""

    def __init__(self, function: TransformFunction) -> None:
        check_transform(function)
        self._function = function
        self._records: dict[int, _Record] = {}

    def apply(
        self, layer: int, keys: ByHead, values: ByHead, weights: Hashable, is_window: bool
    ) -> KeysValues:
        """Returns a layer's new keys and values.

        ``weights`` identifies the model's weights, and ``is_window`` says that the layer slides.
        """
        if layer not in self._records:
            self._records[layer] = self._record(layer, keys, values, weights)
        record = self._records[layer]
        if record.size == len(keys):
            return self._replay(record, keys, values, weights)
        if not is_window:  # New weights have changed how many tokens an earlier edit kept.
            return self._apply_if_unchanged(layer, record, keys, values)
        # A rewind leaves fewer tokens before the window than a replay does. No query sees those.
        new = self._replay(record, _last(keys, record.size), _last(values, record.size), weights)
        return KeysValues(*(_last(x, len(keys)) for x in new))

    def _record(self, layer: int, keys: ByHead, values: ByHead, weights: Hashable) -> _Record:
        # It may need real numbers, as NumPy does. If it is at fault, it raises again below.
        with contextlib.suppress(Exception):
            if not (traced := self._trace(layer, keys, values)).program.calls_back:
                return _Record(len(keys), traced, None, None)
        results = call_transform(self._function, layer, keys, values)
        return _Record(len(keys), None, jax.tree.map(np.array, results), weights)

    def _trace(self, layer: int, *examples: Any) -> Traced:
        return Traced.of(lambda *x: call_transform(self._function, layer, *x), *examples)

    def _replay(
        self, record: _Record, keys: ByHead, values: ByHead, weights: Hashable
    ) -> KeysValues:
        if record.program is not None:
            return record.program(keys, values)
        if record.results is None or record.weights != weights:
            raise _cannot_replay("JAX cannot trace it, so only its results were kept")
        return record.results

    def _apply_if_unchanged(
        self, layer: int, record: _Record, keys: ByHead, values: ByHead
    ) -> KeysValues:
        then = jax.ShapeDtypeStruct((record.size, *keys.shape[1:]), keys.dtype)
        if not record.program or self._trace(layer, then, then).digest() != record.program.digest():
            raise _cannot_replay("it was kept for another number of tokens")
        return call_transform(self._function, layer, keys, values)


def _last(x: ByHead, count: int) -> ByHead:
    """Returns the last ``count`` tokens, after zeros if there are fewer."""
    return jnp.pad(x, ((max(count - len(x), 0), 0), (0, 0), (0, 0)))[-count:]


def _cannot_replay(cause: str) -> ValueError:
    return ValueError(
        f"this context's transform cannot be replayed under the new weights, as {cause}: "
        "rewind the context below it, and transform it again"
    )
