"""The policy that evicts nothing, and reads little."""

import dataclasses

from jaxpaged import validate
from jaxpaged.cache.spec import GLOBAL, KVSpec


@dataclasses.dataclass(frozen=True)
class Quest:
    """After the prompt, each KV head of a global layer from ``dense_layers`` on reads ``pages``.

    They are the newest, and those whose least and greatest keys allow the highest score.
    """

    pages: int
    dense_layers: int = 2

    def __post_init__(self) -> None:
        object.__setattr__(self, "pages", validate.integer("pages", self.pages))
        dense_layers = validate.integer("dense_layers", self.dense_layers, least=0)
        object.__setattr__(self, "dense_layers", dense_layers)

    def layers(self, spec: KVSpec) -> list[int]:
        """Those that read sparsely."""
        return [
            i for i, x in enumerate(spec.layers) if x.group == GLOBAL and i >= self.dense_layers
        ]

    def owners(self, spec: KVSpec) -> list[int]:
        """The layers whose pools they read, and whose pages so need bounds."""
        return sorted({spec.owner(layer) for layer in self.layers(spec)})
