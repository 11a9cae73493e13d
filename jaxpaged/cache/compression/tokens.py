"""What a score sees of one sequence in one layer."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxpaged import validate
from jaxpaged.cache.compression import rotation
from jaxpaged.cache.compression.reads import MAX_QUERIES, ReadLog
from jaxpaged.cache.layer_specs import Rope
from jaxpaged.cache.sinks import softmax_with_sinks

Scores = Annotated[Array, "kv_heads tokens"]

_NO_WIDTH = (
    "which the model does not pass, or whose width a PagedKV does not know: call "
    "kv.attend(..., hidden=..., output_projection=...), and give a PagedKV's spec its hidden_size"
)


class Probe(NamedTuple):
    """Tokens that run after a context and are then discarded, to score a part of it.

    Attributes:
        token_ids: What to run.
        start: The first position that this probe scores.
        end: The position after its last.
    """

    token_ids: Sequence[int]
    start: int
    end: int


class Chunk(struct.PyTreeNode):
    """Consecutive tokens of one sequence as they pass one layer, for ``note`` and ``tally``.

    There is room for a fixed number ``n`` of them, and padding follows. Numbers are float32, and
    zero on padding. What a score does not read is never computed.

    Attributes:
        positions: ``[n]``, where each token stands in the sequence; -1 on padding.
        queries: ``[heads, n, dim]``, normed and not yet rotated.
        keys: ``[kv_heads, n, dim]``, normed and not yet rotated, as the pages round them.
        values: ``[kv_heads, n, dim]``.
    """

    _layer: int = struct.field(pytree_node=False)
    positions: Annotated[Array, "n"]
    queries: Annotated[Array, "heads n dim"]
    keys: Annotated[Array, "kv_heads n dim"]
    values: Annotated[Array, "kv_heads n dim"]
    _hidden: Annotated[Array, "n width"] | None
    _log: ReadLog = struct.field(pytree_node=False, default_factory=ReadLog)

    @property
    def layer(self) -> int:
        """The layer's index in the model."""
        return self._log.note("layer", self._layer)

    @property
    def filled(self) -> Annotated[Array, "n"]:
        """True where there is a token, and False on padding."""
        return self.positions >= 0

    @property
    def hidden(self) -> Annotated[Array, "n width"]:
        """Attention's normed input."""
        return self._log.note("hidden", self._hidden, _NO_WIDTH)


class Tokens(struct.PyTreeNode):
    """What a score sees of one sequence in one layer. It returns ``[kv_heads, tokens]``.

    Each head's tokens come oldest first, and then padding up to a fixed size, which is never kept.
    Numbers are float32, and zero on padding. What a score does not read is never computed.

    Under a probe, the sequence ends with the probe's tokens, and the queries, the attention and
    the tallies are theirs alone.

    Attributes:
        length: The sequence's length.
        keys: ``[kv_heads, tokens, dim]``, normed and rotated.
        values: ``[kv_heads, tokens, dim]``.
        bias: ``[kv_heads, tokens]``, which attention adds to each key's logits. Only a token from
            a ``Past`` has one other than 0.
        positions: ``[kv_heads, tokens]``, where each token stood in the sequence; -1 on padding.
        scored: ``[kv_heads, tokens]``, True for the tokens whose scores count: all of them, or
            those from a probe's ``start`` to its ``end``.
    """

    length: Annotated[Array, ""]
    keys: Annotated[Array, "kv_heads tokens dim"]
    values: Annotated[Array, "kv_heads tokens dim"]
    bias: Annotated[Array, "kv_heads tokens"]
    positions: Annotated[Array, "kv_heads tokens"]
    scored: Annotated[Array, "kv_heads tokens"]
    _layer: int = struct.field(pytree_node=False)
    _queries: Annotated[Array, "n heads dim"]
    _first_query: Annotated[Array, ""]  # Those before this position do not count.
    _scale: Annotated[Array, ""]
    _totals: Annotated[Array, "kv_heads tokens"]
    _rope_offset: Annotated[Array, ""]
    _rope: Rope | None = struct.field(pytree_node=False)
    _notes: Annotated[Array, "kv_heads tokens"] | None = None
    _tallies: Any = None
    _projection: Annotated[Array, "heads dim width"] | None = None
    _probe: Chunk | None = None
    _sinks: Annotated[Array, "heads"] | None = None
    _log: ReadLog = struct.field(pytree_node=False, default_factory=ReadLog)

    @property
    def layer(self) -> int:
        """The layer's index in the model."""
        return self._log.note("layer", self._layer)

    @property
    def filled(self) -> Annotated[Array, "kv_heads tokens"]:
        """True where there is a token, and False on padding."""
        return self.positions >= 0

    @property
    def scale(self) -> Annotated[Array, ""]:
        """The factor by which attention multiplies the product of a query and a key."""
        return self._with_queries(self._scale)

    @property
    def sinks(self) -> Annotated[Array, "heads"] | None:
        """Each head's learned logit that takes weight from the tokens, if the layer has those."""
        return None if self._sinks is None else self._with_queries(self._sinks)

    def queries(self, n: int) -> Annotated[Array, "heads n dim"]:
        """Returns the last ``n`` queries, normed and rotated, with zeros before the first token."""
        n = validate.integer("the number of queries that a score reads", n, most=MAX_QUERIES)
        self._log.queries = max(self._log.queries, n)
        exists = self._query_positions(n) >= 0
        return jnp.where(exists[:, None], self._queries[-n:].swapaxes(0, 1), 0)

    def attention(self, n: int) -> Annotated[Array, "heads n tokens"]:
        """Returns the weights that the last ``n`` queries give to the tokens that are here now."""
        kv_heads, size, dim = self.keys.shape
        queries = self.queries(n).reshape(kv_heads, -1, n, dim) * self._scale
        logits = jnp.einsum("hgnd,htd->hgnt", queries, self.keys, precision="highest")
        logits += self.bias[:, None, None]
        is_earlier = self.positions[:, None] <= self._query_positions(n)[:, None]
        seen = self.filled[:, None] & is_earlier
        sinks = None if self._sinks is None else self._sinks.reshape(kv_heads, -1, 1, 1)
        return softmax_with_sinks(logits, sinks, where=seen[:, None]).reshape(-1, n, size)

    @property
    def total_attention(self) -> Annotated[Array, "kv_heads tokens"]:
        """Each token's attention, summed over all queries so far and averaged over query heads."""
        return self._log.note("total_attention", self._totals)

    @property
    def notes(self) -> Annotated[Array, "kv_heads tokens"]:
        """What the score's ``note(chunk)`` gave for each token as it passed."""
        return self._log.note("notes", self._notes, "but has no method note(chunk) to give them")

    @property
    def tallies(self) -> Any:
        """The sum of what the score's ``tally(chunk)`` gave, over all chunks so far."""
        return self._log.note("tallies", self._tallies, "but has no method tally(chunk)")

    @property
    def output_projection(self) -> Annotated[Array, "heads dim width"]:
        """The matrix that takes each query head's output to the residual stream."""
        return self._log.note("output_projection", self._projection, _NO_WIDTH)

    @property
    def probe(self) -> Chunk:
        """All the tokens of the probe that has just run."""
        remedy = "but there is none: give it a method probes(), or pass probe= to ctx.scores"
        return self._log.note("probe", self._probe, remedy)

    def rotate(
        self, x: Annotated[ArrayLike, "... dim"], positions: Annotated[ArrayLike, "..."]
    ) -> Annotated[Array, "... dim"]:
        """Returns ``x`` as the layer's RoPE would turn a new query or key at these positions."""
        x = jnp.asarray(x, jnp.float32)
        return rotation.rotate(x, jnp.asarray(positions) - self._rope_offset, self._rope)

    def _with_queries(self, array: Array) -> Array:
        """Returns an array that is recorded only beside the last queries."""
        self._log.queries = max(self._log.queries, 1)
        return array

    def _query_positions(self, n: int) -> Annotated[Array, "n"]:
        positions = self.length - n + jnp.arange(n)
        return jnp.where(positions >= self._first_query, positions, -1)
