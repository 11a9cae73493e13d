"""The three ways to extend the cache: a kind of layer, a pool format and a method.

``cache/`` and ``engine/`` know only these classes. Every instance is hashable and never changes,
since compiled programs are looked up by it. CONTRIBUTING.md shows how to add one.
"""

import abc
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import numpy as np
from jax import Array

from pallas_kernels import Rows, xla
from pallas_kernels.formats.scaled import KvType
from pallas_kernels.operands import Backend, Candidates, Mode

if TYPE_CHECKING:
    from jaxpaged.cache.compression.tokens import Tokens
    from jaxpaged.cache.retention.pages import Pages
    from jaxpaged.cache.spec import KVSpec


class GroupSpec(abc.ABC):
    """A kind of layer. Layers of one ``name`` need equal specs, and share their page ids.

    The pages before ``first_visible`` are released, and a save holds the others.
    """

    name: str  # Its key in `num_pages`, `retention` and saves.
    window: int | None  # The most tokens that a query sees, which bounds a sequence's pages.

    @abc.abstractmethod
    def first_visible(self, position: Any) -> Any:
        """Returns the oldest position that a query at ``position`` attends to. It never falls."""

    @abc.abstractmethod
    def floor(self, end: Array) -> Array:
        """Returns the shortest length to rewind to, once positions before ``end`` are released."""


# The pages of one or more layers: a NamedTuple of arrays `[pages, kv_heads, page_size, ...]`.
Pool = Any


class KeysValues(NamedTuple):
    keys: Annotated[Array, "... dim"]
    values: Annotated[Array, "... dim"]


class PoolFormat(abc.ABC):
    """What a page stores of each token and head.

    Pools are sized, copied, compacted and saved array by array, from what ``encode`` returns.
    ``prep`` and ``attention`` run on XLA, unless a format overrides them with kernels.
    """

    name: str  # As `kv_dtype` spells it. Saves go by it alone, so it must imply every parameter.
    dtype: np.dtype  # Of the numbers that `decode` gives.
    backends: tuple[Backend, ...] = ("xla",)  # Those that `prep` and `attention` can use.

    @property
    def has_coarse_keys(self) -> bool:
        """Whether a key loses several percent each time that it is rounded."""
        return False

    @property
    def kv_type(self) -> KvType:
        """What the kernels' guards and checks call these pools."""
        return self.dtype

    @property
    def pallas_dtype(self) -> np.dtype:
        """What the Pallas kernels multiply in, over these pools."""
        return self.dtype

    @abc.abstractmethod
    def encode(
        self, keys: Annotated[Array, "... dim"], values: Annotated[Array, "... dim"]
    ) -> Pool:
        """Returns the stored form of float32 vectors, each by itself, whatever the leading axes."""

    @abc.abstractmethod
    def decode(self, stored: Pool) -> KeysValues:
        """Returns the numbers that some of a pool stands for. Zeros must give zeros."""

    def with_keys(self, stored: Pool, keys: Annotated[Array, "... dim"]) -> Pool:
        """Returns the same values beside other keys. Override it to keep the values' bits."""
        return self.encode(keys, self.decode(stored).values.astype(keys.dtype))

    def for_backend(self, backend: Backend) -> "PoolFormat":
        """Returns the format that ``backend`` holds, which may give the same bytes other dtypes."""
        return self

    def prep(
        self, q: Array, k: Array | None, v: Array | None, pool: Pool, rows: Rows, **options: Any
    ) -> tuple[Array, Pool, Array]:
        """Writes a step's keys and values, with the options of ``pallas_kernels.prep``."""
        rotation = options["rope"], options["rope_offset"]
        return xla.prep_in_any_format(
            self.encode, q, k, v, pool, rows, *rotation, *options["norms"]
        )

    def attention(
        self, q: Array, pool: Pool, rows: Rows, *, scale: float, mode: Mode, **options: Any
    ) -> tuple[Array, Array, Array]:
        """Attends to a pool, with the options and results of ``pallas_kernels.attention``."""
        *edits, window = map(options.get, ("vacant", "packed", "bias", "window"))
        return xla.attention_in_any_format(
            self.decode, q, pool, rows, *edits, scale=scale, window=window, mode=mode
        )


# A method drops pages (`Retention`), drops tokens (`Compression`), reads few pages
# (`SparseAttention`), or rewrites keys and values (`Rewrite`).


class Retention:
    """Chooses which whole pages a sequence keeps. Subclass it to write a policy of your own.

    Attributes:
        interval: ``update`` runs whenever a sequence's length reaches a multiple of this, so its
            result depends on neither chunks nor neighbours. None makes a policy exact: it runs
            after every step, and no page that a query can see is released.
    """

    interval: int | None = 64

    def init(self) -> Any:
        """Returns one sequence's first state, a pytree of arrays that is forked and saved."""
        return ()

    def update(self, state: Any, pages: "Pages") -> tuple[Annotated[Array, "pages"], Any]:
        """Returns True for each page to keep, and the next state. The newest page always stays."""
        raise NotImplementedError

    def max_pages(self, window: int | None, page_size: int) -> int | None:
        """Returns the most pages that a sequence ever holds, or None if there is no bound."""
        return None

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _settings(other) == _settings(self)

    def __hash__(self) -> int:
        return hash((type(self), _settings(self)))


def _settings(policy: object) -> tuple[Any, ...]:
    return tuple((k, v if isinstance(v, Hashable) else id(v)) for k, v in vars(policy).items())


Score = Callable[["Tokens"], Annotated[Array, "kv_heads tokens"]]
ByToken = Annotated[Array, "layers kv_heads tokens"]  # Over the global layers that have pools.


ByHead = Annotated[Array, "tokens kv_heads dim"]
TransformFunction = Callable[[int, ByHead, ByHead], tuple[ByHead, ByHead]]  # Of a layer, K and V.


class Method(abc.ABC):
    """What ``compress`` takes, and ``retention=`` too: edits of the tokens that are cached."""

    @property
    @abc.abstractmethod
    def steps(self) -> "tuple[Step, ...]":
        """The edits that it makes, in order."""


class Step(Method):
    """A method that is one edit."""

    interval: int | Literal["prompt"] = "prompt"  # When it acts as a `retention`.

    @property
    def steps(self) -> "tuple[Step, ...]":
        return (self,)


class Rewrite(Step):
    """Replaces each layer's keys and values by a function of them."""

    function: TransformFunction


class KeptLimits(NamedTuple):
    """Bounds on the tokens that a compression keeps. None is no bound."""

    leaves_whole: int  # A sequence of up to this many tokens is left as it is.
    most_kept: int | None = None  # By any head of a longer one,
    mean_kept: int | None = None  # and on average over its heads, if that is less.


class Compression(Step):
    """Chooses which tokens each KV head keeps. Steps record what ``score`` reads."""

    score: Score  # A field or a method.
    rerotate: bool = False  # Whether the kept keys move to positions 0, 1, 2, ...

    @abc.abstractmethod
    def select(self, scores: ByToken, positions: ByToken, length: Array, spec: "KVSpec") -> ByToken:
        """Returns True for each token to keep. Where ``positions`` is -1 there is no token."""

    @abc.abstractmethod
    def kept_limits(self, spec: "KVSpec", length: int | None) -> KeptLimits:
        """Returns the bounds for a sequence of that length, or with None for all sequences."""

    def keeping_at_least(self, count: int, length: int) -> "Compression":
        """Returns the method for one sequence, in which no probe covers ``count`` tokens."""
        return self


class SparseAttention(abc.ABC):
    """Chooses which pages each query reads after the prompt, from a summary of each full page."""

    @abc.abstractmethod
    def layers(self, spec: "KVSpec") -> list[int]:
        """Returns the global layers that read sparsely."""

    @abc.abstractmethod
    def summarise(self, keys: Annotated[Array, "pages kv_heads page_size dim"]) -> Any:
        """Returns a pytree of arrays ``[pages, kv_heads, ...]``."""

    @abc.abstractmethod
    def choose(
        self, q: Array, summaries: Any, candidates: Candidates, mode: Mode, backend: Backend
    ) -> Annotated[Array, "tokens kv_heads count"]:
        """Returns places in each token's list of pages, in order. Its own page fills the end."""
