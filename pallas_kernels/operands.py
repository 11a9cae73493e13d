"""The calls that every backend has, and the records that they take."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import jax
from jax import Array

from pallas_kernels.formats.scaled import Pool

Backend = Literal["pallas", "interpret", "native", "xla"]
MOSAIC = ("pallas", "interpret")  # The backends that run the Pallas kernels.
Mode = Literal["mixed", "decode", "invariant", "prefix"]  # See `api.attention`.

Pools = tuple[Pool, Pool]  # K and V.
Prepared = tuple[Array, Pools, Array]  # Q, the pools, and which rows were refused.
Attended = tuple[Array, Array, Array]  # The output, its log-sum-exp, and which rows were refused.


class Kernels(NamedTuple):
    """One backend's form of each function of ``api``, which shows how it is called."""

    prep: Callable[..., Prepared]
    attention: Callable[..., Attended]
    best_pages: Callable[..., Array]
    project: Callable[..., tuple[Array, ...]]
    project_grouped: Callable[..., Array]
    convolve: Callable[..., tuple[Array, Array]]
    delta_rule: Callable[..., tuple[Array, Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """One of several layers whose pages lie in the same pools, one layer after another.

    Each layer has ``pages = len(pool) // count`` of them, and page ids run up to that. So page
    ``p`` of this layer is ``pool[index * pages + p]``.

    Attributes:
        index: An int32 scalar, so that layers share a trace. A traced one is clamped to the range.
        count: How many layers the pools hold.
    """

    index: Annotated[Array, ""]
    count: int = dataclasses.field(metadata={"static": True})


class Rows(NamedTuple):
    """A ragged batch in CSR form, with a row for each request. Every array is int32.

    With pages of 16, a row that has released 2 pages and appends positions 40..42 has
    ``kv_lens`` 43 and ``page_origin`` 2, and writes offsets 8..10 of its first page.

    Attributes:
        q_indptr: Row ``r`` owns the packed tokens ``q_indptr[r]:q_indptr[r + 1]``. A row with none
            is never refused. Tokens from ``q_indptr[-1]`` on are padding.
        kv_lens: Each row's length. Its tokens are its last positions.
        page_indptr: Row ``r`` lists ``page_indices[page_indptr[r]:page_indptr[r + 1]]``.
        page_indices: Page ids. Those that a row lists but does not use are never read.
        page_origin: How many pages each row has released. No query sees their positions.
        first_visible: Each query's first visible position, in place of the window. It must never
            fall along a row.
        layer: Whose pages these are, if the pools hold those of several layers.
    """

    q_indptr: Annotated[Array, "rows+1"]
    kv_lens: Annotated[Array, "rows"]
    page_indptr: Annotated[Array, "rows+1"]
    page_indices: Annotated[Array, "entries"]
    page_origin: Annotated[Array, "rows"] | None = None
    first_visible: Annotated[Array, "tokens"] | None = None
    layer: Layer | None = None


class StateRows(NamedTuple):
    """A ragged batch for a recurrent layer, whose pool has one state in each page. All is int32.

    Attributes:
        q_indptr: As in ``Rows``. It must rise from 0. A row with no tokens writes nothing.
        source: The page that each row starts from. One outside the pool stands for zeros.
        target: The page that gets its last state, if that is in the pool. It may be the row's own
            source, but must not be another row's source or target.
    """

    q_indptr: Annotated[Array, "rows+1"]
    source: Annotated[Array, "rows"]
    target: Annotated[Array, "rows"]


class Packed(NamedTuple):
    """More keys for each KV head, which lie end to end in its row's first pages.

    A *cell* is one layer's and head's part of a page. Take the cells of the row's listed pages in
    order: by page, then layer, then head. Their tokens are numbered from 0, and a head owns any run
    of them, whatever layers and heads those cells would otherwise serve. So a row's pages hold
    heads of any lengths with no gap. Every query of the row sees all of its head's run.

    Attributes:
        first: The number of the run's first token.
        length: How many tokens it has. A length below 1 is no run.
    """

    first: Annotated[Array, "rows kv_heads"]
    length: Annotated[Array, "rows kv_heads"]


class Shared(NamedTuple):
    """Groups of rows that begin with the same pages, all of them before their queries.

    Attributes:
        leader: A row's number, which is equal within a group.
        pages: How many first pages the row's group shares, or 0.
    """

    leader: Annotated[Array, "rows"]
    pages: Annotated[Array, "rows"]


class Bounds(NamedTuple):
    """The least and greatest key of each full page, dim by dim."""

    least: Annotated[Array, "pages kv_heads dim"]
    greatest: Annotated[Array, "pages kv_heads dim"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Candidates:
    """The pages that each token of a sparse step may choose from."""

    page_indices: Annotated[Array, "entries"]  # The rows' lists of page ids, as in `Rows`.
    entry: Annotated[Array, "tokens"]  # Where the token's list begins.
    earlier: Annotated[Array, "tokens"]  # How many listed pages come before the token's own.
    width: int = dataclasses.field(metadata={"static": True})  # The entries in each list.


class RopeTable(NamedTuple):
    """RoPE's angles. Dim ``i < pairs`` turns with dim ``i + dim // 2``, and no other dim turns.

    Attributes:
        cos, sin: The float32 cosine and sine for each position and pair.
    """

    cos: Annotated[Array, "positions pairs"]
    sin: Annotated[Array, "positions pairs"]


class Norms(NamedTuple):
    """The RMS norms that ``prep`` applies to each head, before RoPE.

    Attributes:
        q, k: The final multiplier of each dim, or None for no norm.
        v: Whether V gets a norm with no weight, as in Gemma 4.
        eps: What is added to the mean square.
    """

    q: Annotated[Array, "dim"] | None = None
    k: Annotated[Array, "dim"] | None = None
    v: bool = False
    eps: float = 1e-6
