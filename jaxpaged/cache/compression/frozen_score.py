"""Traces a score for one model, so that it stays as it was when the user passed it."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.compression.given import GivenScores
from jaxpaged.cache.compression.reads import CHUNK_SIZES, MAX_QUERIES, ReadLog, Reads, Recorder
from jaxpaged.cache.compression.tokens import Chunk, Tokens
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import Score
from jaxpaged.cache.registry import is_registered
from jaxpaged.cache.spec import KVSpec
from jaxpaged.traced import Traced


class FrozenScore(struct.PyTreeNode):
    """A score as programs. Its arrays are data, so new values of them compile nothing."""

    programs: dict[int, dict[int, Traced]]  # By the pages that a sequence is padded to, and layer.
    recorder: Recorder | None
    queries: int = struct.field(pytree_node=False)  # How many of the last ones it reads.
    names: frozenset[str] = struct.field(pytree_node=False)  # All else that it reads and costs.
    width: int = struct.field(pytree_node=False)  # The model's, or 0 if that is not known.
    probe_size: int = struct.field(pytree_node=False)  # The room in `Tokens.probe`, or 0 for none.
    is_given: bool = struct.field(pytree_node=False)  # Whether it only looks numbers up.

    @property
    def model_inputs(self) -> frozenset[str]:
        """Those of ``ScoreInputs`` that the model must pass."""
        recorded = {"hidden"} if self.recorder and self.recorder.reads_hidden else set()
        return self.names & {"hidden", "output_projection"} | recorded

    @property
    def reads(self) -> Reads:
        """What to record of the tokens whose queries count: the probe's, if there is one."""
        return Reads(
            queries=self.probe_size if "probe" in self.names else self.queries,
            hidden="hidden" in self.names,
            totals="total_attention" in self.names,
            recorders=frozenset([self.recorder] if self.recorder else []),
        )

    @property
    def context_reads(self) -> Reads:
        """What to record of the sequence itself. Under a probe, that is only its notes."""
        if not self.probe_size:
            return self.reads
        return Reads(recorders=frozenset(x for x in self.reads.recorders if x.has_notes))

    @property
    def all_programs(self) -> list[Traced]:
        programs = [x for by_layer in self.programs.values() for x in by_layer.values()]
        return programs + list(self.recorder.programs.values() if self.recorder else [])

    def digest(self) -> str:
        """Returns a digest of what it computes, with the values of its arrays."""
        # Layers that are alike share a program, whose arrays may be large.
        digests = {x: x.digest() for x in set(self.all_programs)}
        return hashlib.sha256("".join(digests[x] for x in self.all_programs).encode()).hexdigest()

    def size_for(self, pages: int) -> int:
        """Returns the fewest pages that it was traced for and that cover these."""
        return min(size for size in self.programs if size >= pages)


def freeze_score(
    score: Score, spec: KVSpec, page_size: int, sizes: Sequence[int], probe_size: int = 0
) -> FrozenScore:
    """Traces a score for these numbers of pages, which finds its faults before any change."""
    width, is_fixed = spec.hidden_size or 0, is_registered(score)
    recorder = (_trace_recorder_once if is_fixed else _trace_recorder)(score, spec, width)
    programs, queries, names = {}, 0, set[str]()
    for pages in sizes:
        trace = _trace_score_once if is_fixed else _trace_score
        programs[pages], log = trace(score, recorder, spec, width, pages * page_size, probe_size)
        queries, names = max(queries, log.queries), names | log.names
    return FrozenScore(
        programs=programs,
        recorder=recorder,
        queries=queries,
        names=frozenset(names),
        width=width,
        probe_size=probe_size,
        is_given=isinstance(score, GivenScores),
    )


def call_score(score: Score, tokens: Tokens) -> Annotated[Array, "kv_heads tokens"]:
    """Returns a layer's scores in float32. Raises ``ValueError`` if they have the wrong shape."""
    what = "a score must return an array [kv_heads, tokens]"
    return _checked(score(tokens), what, tokens.positions.shape, tokens._layer)


def call_recorders(score: Score, chunks: list[Chunk]) -> tuple[dict[int, Array], dict[int, Any]]:
    """Returns a score's notes and its tallies in float32, each by layer if it has that method."""
    notes, tallies = {}, {}
    for chunk in chunks:
        if note := getattr(score, "note", None):
            what = "a score's note must return an array [kv_heads, n]"
            notes[chunk.layer] = _checked(note(chunk), what, chunk.keys.shape[:2], chunk.layer)
        if tally := getattr(score, "tally", None):
            tallies[chunk.layer] = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), tally(chunk))
    return notes, tallies


def _checked(result: Any, what: str, wanted: tuple[int, ...], layer: int) -> Array:
    if (shape := getattr(result, "shape", None)) != wanted:
        got = type(result).__name__ if shape is None else shape
        raise ValueError(f"{what}, here {wanted}: got {got} for layer {layer}")
    return jnp.asarray(result, jnp.float32)


def _array(*shape: int, dtype: Any = jnp.float32) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def _example_chunk(spec: KVSpec, index: int, width: int, size: int, log: ReadLog) -> Chunk:
    layer = spec.layers[index]
    keys = _array(layer.kv_heads, size, layer.head_dim)
    return Chunk(
        _layer=index,
        positions=_array(size, dtype=jnp.int32),
        queries=_array(layer.q_heads, size, layer.head_dim),
        keys=keys,
        values=keys,
        _hidden=_array(size, width) if width else None,
        _log=log,
    )


def _trace_recorder(score: Score, spec: KVSpec, width: int) -> Recorder | None:
    if not (getattr(score, "note", None) or getattr(score, "tally", None)):
        return None
    log, programs = ReadLog(), {}
    for size in CHUNK_SIZES:
        chunks = [_example_chunk(spec, i, width, size, log) for i in spec.owners(GLOBAL)]
        programs[size] = Traced.of(functools.partial(call_recorders, score), chunks)
    (notes, tallies), (_, more_tallies) = (x.results for x in programs.values())
    if tallies != more_tallies:
        raise ValueError("a score's tally must sum over the chunk's tokens, whatever their number")
    program = programs[CHUNK_SIZES[-1]]
    key = program.program.digest if validate.is_traced(program) else program.digest()
    return Recorder(programs, key, bool(notes), "hidden" in log.names, width)


def _trace_score(
    score: Score, recorder: Recorder | None, spec: KVSpec, width: int, size: int, probe_size: int
) -> tuple[dict[int, Traced], ReadLog]:
    log, programs, integer = ReadLog(), dict[int, Traced](), _array(dtype=jnp.int32)
    tallies = recorder.programs[1].results[1] if recorder else {}
    for index in spec.owners(GLOBAL):
        layer = spec.layers[index]
        # A score that never asks which layer it has does the same in any that is alike.
        alike = [
            i for i in programs if (spec.layers[i], tallies.get(i)) == (layer, tallies.get(index))
        ]
        if alike and "layer" not in log.names:
            programs[index] = programs[alike[0]]
            continue
        keys, numbers = _array(layer.kv_heads, size, layer.head_dim), _array(layer.kv_heads, size)
        tokens = Tokens(
            _layer=index,
            length=integer,
            keys=keys,
            values=keys,
            bias=numbers,
            positions=_array(layer.kv_heads, size, dtype=jnp.int32),
            scored=_array(layer.kv_heads, size, dtype=bool),
            _queries=_array(MAX_QUERIES, layer.q_heads, layer.head_dim),
            _first_query=integer,
            _scale=_array(),
            _totals=numbers,
            _rope_offset=integer,
            _rope=layer.rope,
            _notes=numbers if recorder and recorder.has_notes else None,
            _tallies=tallies.get(index),
            _projection=_array(layer.q_heads, layer.head_dim, width) if width else None,
            _probe=_example_chunk(spec, index, width, probe_size, log) if probe_size else None,
            _sinks=_array(layer.q_heads) if layer.has_sinks else None,
            _log=log,
        )
        programs[index] = Traced.of(functools.partial(call_score, score), tokens)
    return programs, log


_trace_recorder_once = functools.lru_cache(maxsize=64)(_trace_recorder)
_trace_score_once = functools.lru_cache(maxsize=256)(_trace_score)
