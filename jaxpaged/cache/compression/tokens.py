"""What a score sees of one sequence in one layer."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxpaged import validate

MAX_QUERIES = 64
Scores = Annotated[Array, "kv_heads tokens"]


@dataclasses.dataclass(frozen=True)
class Reads:
    """What a score reads that no page holds, and that steps must therefore record."""

    queries: int = 0  # How many of the last queries.
    totals: bool = False  # Each token's total attention.

    def __bool__(self) -> bool:
        return bool(self.queries or self.totals)

    def __or__(self, other: "Reads") -> "Reads":
        return Reads(max(self.queries, other.queries), self.totals or other.totals)

    def covers(self, other: "Reads") -> bool:
        return self | other == self

    def first_query(self, length: int) -> int:
        """Returns the earliest position whose query a score at ``length`` depends on."""
        return 0 if self.totals else max(length - self.queries, 0)


class ReadLog:
    """Collects what a score reads while it is traced."""

    reads = Reads()


class Tokens(struct.PyTreeNode):
    """What a score sees of one sequence in one layer. It returns ``[kv_heads, tokens]``.

    Each head's tokens come oldest first, and then padding up to a fixed size, which is never kept.
    Numbers are float32, and zero on padding. What a score does not read is never computed.

    Attributes:
        layer: The layer's index in the model.
        length: The sequence's length.
        keys: ``[kv_heads, tokens, dim]``, normed and rotated.
        values: ``[kv_heads, tokens, dim]``.
        positions: ``[kv_heads, tokens]``, where each token stood in the sequence; -1 on padding.
    """

    layer: int = struct.field(pytree_node=False)
    length: Annotated[Array, ""]
    keys: Annotated[Array, "kv_heads tokens dim"]
    values: Annotated[Array, "kv_heads tokens dim"]
    positions: Annotated[Array, "kv_heads tokens"]
    _queries: Annotated[Array, "n heads dim"]
    _scale: Annotated[Array, ""]
    _totals: Annotated[Array, "kv_heads tokens"]
    _log: ReadLog = struct.field(pytree_node=False, default=ReadLog())

    @property
    def filled(self) -> Annotated[Array, "kv_heads tokens"]:
        """True where there is a token, and False on padding."""
        return self.positions >= 0

    def queries(self, n: int) -> Annotated[Array, "heads n dim"]:
        """Returns the last ``n`` queries, normed and rotated, with zeros before the first token."""
        n = validate.integer("the number of queries that a score reads", n, most=MAX_QUERIES)
        self._log.reads |= Reads(queries=n)
        exists = self._query_positions(n) >= 0
        return jnp.where(exists[:, None], self._queries[-n:].swapaxes(0, 1), 0)

    def attention(self, n: int) -> Annotated[Array, "heads n tokens"]:
        """Returns the weights that the last ``n`` queries give to the tokens that are here now."""
        kv_heads, size, dim = self.keys.shape
        queries = self.queries(n).reshape(kv_heads, -1, n, dim) * self._scale
        logits = jnp.einsum("hgnd,htd->hgnt", queries, self.keys, precision="highest")
        is_earlier = self.positions[:, None] <= self._query_positions(n)[:, None]
        seen = self.filled[:, None] & is_earlier
        return jax.nn.softmax(logits, where=seen[:, None]).reshape(-1, n, size)

    @property
    def total_attention(self) -> Annotated[Array, "kv_heads tokens"]:
        """Each token's attention, summed over all queries so far and averaged over query heads."""
        self._log.reads |= Reads(totals=True)
        return self._totals

    def _query_positions(self, n: int) -> Annotated[Array, "n"]:
        return self.length - n + jnp.arange(n)
