"""What sequences and steps take of pages and of memory."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from jaxpaged import validate
from jaxpaged.cache.creation import rope_positions, row_width, table_bytes
from jaxpaged.cache.retention.exact import Retention, releases
from jaxpaged.cache.spec import GLOBAL, KVSpec
from jaxpaged.methods.quest import Quest
from jaxpaged.methods.top_tokens import top_tokens_in
from pallas_kernels.guards import MAX_ELEMENTS

# Arrays of a step's logits that can be alive at once: those of this step and of the one launched
# ahead of it, and what penalties and filters make of them.
_LOGIT_COPIES = 6
_TABLE_ROW_COPIES = 8  # Likewise, of the page table's rows that a step reads and rewrites.
_FEWEST_EDITED_PAGES = 16


@dataclasses.dataclass(frozen=True)
class MemoryModel:
    """How many pages and bytes sequences take in each group."""

    spec: KVSpec
    page_size: int
    dtype: np.dtype
    policies: dict[str, Retention]
    quest: Quest | None = None

    @property
    def releases(self) -> bool:
        windows = self.spec.windows
        return bool(self.intervals) or any(
            releases(x, windows[g]) for g, x in self.policies.items()
        )

    @property
    def intervals(self) -> list[int]:
        policy = top_tokens_in(self.policies)
        intervals = [policy and policy.period, *(x.interval for x in self.policies.values())]
        return [interval for interval in intervals if interval]

    @property
    def is_compressible(self) -> bool:
        return GLOBAL in self.policies and self.policies[GLOBAL].interval is None

    def keeps_everything(self, group: str) -> bool:
        return self.bound(group) is None and self.policies[group].interval is None

    def bound(self, group: str) -> int | None:
        return self.policies[group].max_pages(self.spec.windows[group], self.page_size)

    def pages(self, group: str, length: int) -> int:
        """The fewest pages in which one sequence can reach ``length``."""
        whole = -(-length // self.page_size)
        return min(whole, self.bound(group) or whole)

    def pools(self, seqs: int, length: int, chunk_size: int) -> dict[str, int]:
        """Pages for ``seqs`` sequences of ``length``, one of which is taking in a chunk."""
        whole, chunk = -(-length // self.page_size), -(-chunk_size // self.page_size)
        return {g: min(seqs * self.pages(g, length) + chunk, seqs * whole) for g in self.policies}

    def edit_sizes(self, group: str, width: int) -> list[int]:
        """The numbers of pages that edits are compiled for, where a row has that ``width``."""
        smaller = [] if self.bound(group) else [2**i for i in range(width.bit_length())]
        return [*(x for x in smaller if _FEWEST_EDITED_PAGES <= x < width), width]

    def most_pages(self, group: str) -> int:
        """As many as int32 offsets can reach."""
        spec = self.spec
        widest = max(spec.pool_heads(i) * spec.layers[i].head_dim for i in spec.owners(group))
        return MAX_ELEMENTS // (widest * self.page_size)

    def page_bytes(self, group: str) -> int:
        return self.spec.token_size(group) * self.page_size * self.dtype.itemsize

    def bytes(self, pages: Mapping[str, int]) -> int:
        return sum(count * self.page_bytes(group) for group, count in pages.items())

    def capacity(self, pages: Mapping[str, int]) -> int:
        """The longest sequence that the groups which keep everything can hold."""
        full = [count * self.page_size for g, count in pages.items() if self.keeps_everything(g)]
        return min(full, default=validate.INT32_MAX)

    def slots(self, seqs: int, contexts: int) -> int:
        """An edit may fork its context, and a prompt stays until its samples have forked.

        One more is for a cached prefix, which cannot give way to a sequence that forks from it.
        """
        return contexts * (2 if self.releases else 1) + 2 * seqs + 1

    def table_bytes(self, pages: Mapping[str, int], slots: int, max_len: int, chunk: int) -> int:
        entries = slots * self._row_entries(max_len, chunk) + sum(pages.values())
        return table_bytes(entries, rope_positions(self.spec, self.policies, max_len))

    def notes_bytes(self, pages: Mapping[str, int]) -> int:
        """What a ``TopTokens`` retention or Quest stores beside each global page."""
        spec, each = self.spec, 0
        if top_tokens_in(self.policies):
            each = 8 * math.prod(spec.compressed_shape) * self.page_size
        for i in self.quest.owners(spec) if self.quest else ():
            each += 2 * spec.pool_heads(i) * spec.layers[i].head_dim * self.dtype.itemsize
        return each * pages.get(GLOBAL, 0)

    def step_bytes(self, weight_bytes: int, rows: int, max_len: int, chunk: int) -> int:
        """An estimate, on the high side, of what the largest step takes while it runs."""
        # A spec does not have the MLP's width, which is under the root of a layer's bytes in the
        # usual proportions. Its gate, its input and their product are in float32.
        width = math.isqrt(weight_bytes // len(self.spec.layers))
        queries = (self.spec.layers[i] for i in self.spec.owners(GLOBAL))  # A step may give them.
        activations = chunk * (3 * width + sum(x.q_heads * x.head_dim for x in queries) // 2)
        logits = _LOGIT_COPIES * rows * self.spec.vocab_size
        table_rows = _TABLE_ROW_COPIES * rows * self._row_entries(max_len, chunk)
        return 4 * (activations + logits + table_rows)

    def _row_entries(self, max_len: int, chunk: int) -> int:
        return sum(
            row_width(policy, self.spec.windows[group], self.page_size, max_len, chunk)
            for group, policy in self.policies.items()
        )
