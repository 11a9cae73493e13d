"""The records that every backend takes. Pools are ``[pages, kv_heads, page_size, dim]``."""

from typing import Annotated, Literal, NamedTuple

from jax import Array

Backend = Literal["pallas", "interpret", "native", "xla"]
MOSAIC = ("pallas", "interpret")  # The backends that run the Pallas kernels.

Mode = Literal["mixed", "decode", "invariant", "prefix"]
"""What attention may assume, and what it must promise.

``"decode"``: no row has more than one query. ``"mixed"``: rows have any number.
``"invariant"``: as mixed, and a query's bits depend on nothing but its position and the keys that
it sees, so one routine serves all rows and KV blocks are aligned to absolute positions.
``"prefix"``: the queries come after their row's ``kv_lens`` keys, so each sees up to the last.
"""


class Rows(NamedTuple):
    """A ragged batch, one request a row. Everything is int32.

    Row ``r`` owns the packed tokens ``q_indptr[r]:q_indptr[r + 1]``, which are the last of its
    ``kv_lens[r]`` positions, and the pages ``page_indices[page_indptr[r]:page_indptr[r + 1]]``.
    Position ``t`` is in the row's page ``t // page_size - page_origin[r]``. A row may list more
    pages than it uses; the spare ids are never read or checked. A row with no tokens idles, and is
    never refused. Tokens from ``q_indptr[-1]`` on are padding.

    With pages of 16, a row that has released 2 pages and appends positions 40..42 has
    ``kv_lens`` 43 and ``page_origin`` 2, and writes slots 8..10 of its first page.
    """

    q_indptr: Annotated[Array, "rows+1"]
    kv_lens: Annotated[Array, "rows"]
    page_indptr: Annotated[Array, "rows+1"]
    page_indices: Annotated[Array, "entries"]
    page_origin: Annotated[Array, "rows"] | None = None
    # Each query's first visible position, in place of the window. Never falls along a row.
    first_visible: Annotated[Array, "tokens"] | None = None


class Shared(NamedTuple):
    """Rows with one ``leader`` have the same first ``pages`` pages, all before their queries."""

    leader: Annotated[Array, "rows"]
    pages: Annotated[Array, "rows"]  # Equal within a group; 0 for a row that shares nothing.


class Bounds(NamedTuple):
    """The least and greatest key of each full page, dim by dim. fp8 is held as bytes."""

    least: Annotated[Array, "pages kv_heads dim"]
    greatest: Annotated[Array, "pages kv_heads dim"]


class Candidates(NamedTuple):
    """The pages that each token of a sparse step may choose from."""

    page_indices: Annotated[Array, "entries"]  # The rows' lists of page ids, as in `Rows`.
    entry: Annotated[Array, "tokens"]  # Where the token's list begins.
    earlier: Annotated[Array, "tokens"]  # How many listed pages come before the token's own.
    width: int  # The entries in each list.


class RopeTable(NamedTuple):
    """Float32 cosines and sines by position.

    Dim ``i < pairs`` turns with dim ``i + dim // 2``, and every other dim passes through.
    """

    cos: Annotated[Array, "positions pairs"]
    sin: Annotated[Array, "positions pairs"]


class Norms(NamedTuple):
    """RMS norms over each head, in float32, before RoPE. A weight is the final multiplier."""

    q: Annotated[Array, "dim"] | None = None
    k: Annotated[Array, "dim"] | None = None
    v: bool = False  # Gemma 4's weightless norm.
    eps: float = 1e-6
