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
    """The tokens that one ``step`` appends. ``pack`` and ``decode`` build one for you.

    Args:
        slots: ``[rows]``, the sequence that each row appends to.
        tokens: ``[tokens]``, the rows' ids one after another, and then any padding.
        counts: ``[rows]``, how many tokens each row appends. A row of 0 idles.
    """

    slots: Annotated[Array, "rows"]
    tokens: Annotated[Array, "tokens"]
    counts: Annotated[Array, "rows"]
    # A promise that no count exceeds 1, which leaves prefill out of the compiled step.
    _decoding: bool = dataclasses.field(default=False, repr=False, metadata={"static": True})

    @classmethod
    def pack(cls, appends: Mapping[int, Sequence[int] | ArrayLike]) -> "Batch":
        """Builds a batch on the host from ``{slot: ids}``, with its rows in that order."""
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
        """Builds a batch of one token for each slot, traced or not. Rows not ``active`` idle."""
        slots, tokens = (
            jnp.atleast_1d(validate.int32s(*x)) for x in [("slots", slots), ("tokens", tokens)]
        )
        if slots.ndim != 1 or tokens.shape != slots.shape:
            raise ValueError(f"decode takes one token a slot: got {tokens.shape} for {slots.shape}")
        if active is None:
            return cls(slots, tokens, jnp.ones_like(slots), True)
        active = jnp.broadcast_to(jnp.asarray(active, bool), slots.shape)
        return cls(slots, tokens[jnp.argsort(~active)], active.astype(jnp.int32), True)
