"""Tang et al., "Quest: Query-Aware Sparsity for Efficient Long-Context LLM Inference"."""

import dataclasses

from jax import Array

from jaxpaged import validate
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import SparseAttention
from jaxpaged.cache.registry import register
from jaxpaged.cache.spec import KVSpec
from pallas_kernels.api import best_pages
from pallas_kernels.operands import Backend, Bounds, Candidates, Mode


@register
@dataclasses.dataclass(frozen=True)
class Quest(SparseAttention):
    """Evicts nothing, but lets each query after the prompt read only a few pages.

    A KV head reads its newest page, and those whose least and greatest keys allow the highest
    score. Pass it as ``sparse=`` to ``LLM`` or ``PagedKV.create``.

    Args:
        pages: How many pages each KV head reads.
        dense_layers: How many of the model's first layers still read everything.

    Paper: https://arxiv.org/abs/2406.10774
    """

    pages: int
    dense_layers: int = 2

    def __post_init__(self) -> None:
        object.__setattr__(self, "pages", validate.integer("pages", self.pages))
        dense_layers = validate.integer("dense_layers", self.dense_layers, least=0)
        object.__setattr__(self, "dense_layers", dense_layers)

    def layers(self, spec: KVSpec) -> list[int]:
        later = range(self.dense_layers, len(spec.layers))
        return [i for i in later if spec.layers[i].group == GLOBAL]

    def summarise(self, keys: Array) -> Bounds:
        return Bounds(keys.min(axis=2), keys.max(axis=2))

    def choose(
        self, q: Array, summaries: Bounds, candidates: Candidates, mode: Mode, backend: Backend
    ) -> Array:
        return best_pages(q, summaries, candidates, count=self.pages, mode=mode, backend=backend)
