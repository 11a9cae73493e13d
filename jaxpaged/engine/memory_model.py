"""Works out the pages and bytes that sequences and steps will take, before any is allocated."""

import functools
import math
from collections.abc import Mapping

import jax

from jaxpaged import validate
from jaxpaged.cache.config import CacheConfig
from jaxpaged.cache.groups import GLOBAL, RECURRENT
from jaxpaged.cache.pools.arrays import count_bytes
from jaxpaged.cache.protocols import Compression
from jaxpaged.cache.retention.exact import releases
from jaxpaged.cache.sparse import summarised_layers
from pallas_kernels.guards import MAX_ELEMENTS

# Arrays of a step's logits that can be alive at once: those of this step and of the one launched
# ahead of it, and what penalties and filters make of them.
_LOGIT_COPIES = 6
_TABLE_ROW_COPIES = 8  # The same, of the page table's rows that a step reads and rewrites.


class MemoryModel(CacheConfig):
    """A cache's configuration, with the arithmetic that sizes and schedules it."""

    @functools.cached_property
    def intervals(self) -> list[int]:
        """The intervals of the lossy methods, at whose multiples a chunk must end."""
        intervals = [self.period, *(x.interval for x in self.policies.values())]
        return [interval for interval in intervals if interval]

    @functools.cached_property
    def releases(self) -> bool:
        """Whether a live sequence can ever lose a page, so that a step may not be undone."""
        return bool(self.intervals or self.spec.states) or self.releases_at_any_step

    @functools.cached_property
    def releases_at_any_step(self) -> bool:
        """Whether an exact policy gives up the pages that a window has left."""
        windows = self.spec.windows
        return any(x.interval is None and releases(x, windows[g]) for g, x in self.policies.items())

    @property
    def is_compressible(self) -> bool:
        """Whether a context may be compressed."""
        has_every_page = GLOBAL in self.policies and self.policies[GLOBAL].interval is None
        return has_every_page and self.sparse is None

    def keeps_everything(self, group: str) -> bool:
        if group == GLOBAL and any(isinstance(x, Compression) for x in self.periodic_steps):
            return False
        return self.max_pages(group) is None and self.policies[group].interval is None

    def pages(self, group: str, length: int) -> int:
        """Returns the fewest pages in which one sequence can reach ``length``."""
        whole = -(-length // self.page_size)
        return min(whole, self.max_pages(group) or whole)

    def pools(self, seqs: int, length: int, chunk_size: int) -> dict[str, int]:
        """Returns the pages for ``seqs`` sequences of ``length``, of which one takes in a chunk."""
        whole, chunk = -(-length // self.page_size), -(-chunk_size // self.page_size)
        pages = {g: min(seqs * self.pages(g, length) + chunk, seqs * whole) for g in self.policies}
        return pages | {RECURRENT: seqs} if self.spec.states else pages

    def addressable_pages(self, group: str) -> int:
        """Returns the most pages that int32 offsets can reach in each of a group's pools."""
        return MAX_ELEMENTS // max(
            (x.cells * self.page_size for x in self.spec.banks(group)), default=1
        )

    def capacity(self, pages: Mapping[str, int]) -> int:
        """Returns the longest sequence that the groups which keep everything can hold."""
        full = [count * self.page_size for g, count in pages.items() if self.keeps_everything(g)]
        return min(full, default=validate.INT32_MAX)

    @functools.cached_property
    def method_bytes_per_page(self) -> int:
        """What the cache's methods store beside each global page: origins, or summaries."""
        total = 8 * math.prod(self.spec.compressed_shape) * self.page_size if self.compresses else 0
        for layer in summarised_layers(self.sparse, self.spec):
            keys = jax.ShapeDtypeStruct((1, *self.page_shape(layer)), self.pool_format.dtype)
            total += count_bytes(jax.eval_shape(self.sparse.summarise, keys))  # type: ignore[union-attr]
        return total

    def step_bytes(self, weight_bytes: int, rows: int, max_len: int, chunk: int) -> int:
        """Returns an estimate, on the high side, of what the largest step takes while it runs."""
        # A spec does not have the MLP's width, which is under the root of a layer's bytes in the
        # usual proportions. Its gate, its input and their product are in float32.
        width = math.isqrt(weight_bytes // len(self.spec.layers))
        queries = (self.spec.layers[i] for i in self.spec.owners(GLOBAL))  # A step may give them.
        activations = chunk * (3 * width + sum(x.q_heads * x.head_dim for x in queries) // 2)
        logits = _LOGIT_COPIES * rows * self.spec.vocab_size
        row_entries = sum(self.row_width(group, max_len, chunk) for group in self.policies)
        # XLA gathers the rows' states of one layer, and computes their next ones beside them.
        states = 2 * rows * max(map(count_bytes, self.spec.states.values()), default=0)
        return 4 * (activations + logits + _TABLE_ROW_COPIES * rows * row_entries) + states
