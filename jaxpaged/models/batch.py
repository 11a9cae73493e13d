"""The tokens of one step."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxpaged import validate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Row ``r`` appends the next ``counts[r]`` of the packed ``tokens`` to sequence ``slots[r]``.

    A count of 0 idles, and tokens beyond the last row's are padding. All three may be traced.
    """

    slots: Annotated[Array, "rows"]
    tokens: Annotated[Array, "tokens"]
    counts: Annotated[Array, "rows"]
    # A promise that no count exceeds 1, which leaves prefill out of the compiled step.
    _decoding: bool = dataclasses.field(default=False, repr=False, metadata={"static": True})

    @classmethod
    def pack(cls, appends: Mapping[int, Sequence[int] | ArrayLike]) -> "Batch":
        """A batch from ``{slot: ids}``, built on the host, with its rows in that order."""
        if not isinstance(appends, Mapping):
            raise TypeError(f"pack takes a dict from slot to token ids, not {appends!r:.80}")
        rows = [validate.token_ids(f"the ids of slot {slot}", x) for slot, x in appends.items()]
        counts: Any = np.array([len(row) for row in rows], np.int32)
        if not counts.any():
            raise ValueError("the batch is empty: give at least one slot a token")
        tokens: Any = np.concatenate(rows)
        return cls(validate.int32s("slots", list(appends)), tokens, counts, bool(counts.max() == 1))

    @classmethod
    def decode(
        cls,
        slots: Annotated[ArrayLike, "rows"],
        tokens: Annotated[ArrayLike, "rows"],
        active: Annotated[ArrayLike, "rows"] | None = None,
    ) -> "Batch":
        """One token for each slot. A row that is not ``active`` idles."""
        slots, tokens = (
            jnp.atleast_1d(validate.int32s(*x)) for x in [("slots", slots), ("tokens", tokens)]
        )
        if slots.ndim != 1 or tokens.shape != slots.shape:
            raise ValueError(f"decode takes one token a slot: got {tokens.shape} for {slots.shape}")
        if active is None:
            return cls(slots, tokens, jnp.ones_like(slots), True)
        active = jnp.broadcast_to(jnp.asarray(active, bool), slots.shape)
        return cls(slots, tokens[jnp.argsort(~active)], active.astype(jnp.int32), True)
