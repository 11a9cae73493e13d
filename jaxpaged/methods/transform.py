"""A function of keys and values as a method, so that it can be a retention."""

import dataclasses
from typing import Literal

from jaxpaged.cache.compression.transform import check_transform
from jaxpaged.cache.limits import checked_interval
from jaxpaged.cache.protocols import Rewrite, TransformFunction


@dataclasses.dataclass(frozen=True)
class Transform(Rewrite):
    """Replaces each layer's keys and values by ``function(layer, keys, values)``.

    Args:
        function: It gets and returns float32 ``[tokens, kv_heads, dim]``, as in
            ``Context.transform``. Each time it gets all the resident tokens, not only the new ones.
        interval: When it acts as a retention: once after the ``"prompt"``, or whenever the length
            reaches a multiple of this number.
    """

    function: TransformFunction
    interval: int | Literal["prompt"] = "prompt"

    def __post_init__(self) -> None:
        check_transform(self.function)
        object.__setattr__(self, "interval", checked_interval(self.interval))
