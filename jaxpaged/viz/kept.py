"""Which tokens each layer and head of a context holds."""

import dataclasses
from typing import Annotated, Any

import numpy as np

from jaxpaged.viz.figure import plot_shaded
from jaxpaged.viz.kept_layout import Passages, ShadedLayout, lay_out_kept
from jaxpaged.viz.svg import shaded_to_svg


@dataclasses.dataclass(frozen=True, eq=False)
class Kept:
    """A snapshot, from ``ctx.kept()``. It draws itself in a notebook."""

    layers: dict[int, Annotated[np.ndarray, "kv_heads tokens"]]  # True for a token that is held.
    _start: int
    _passages: Passages
    _notes: list[str]

    @property
    def share(self) -> Annotated[np.ndarray, "tokens"]:
        """For each token, the share of the heads that hold it."""
        heads = sum(len(held) for held in self.layers.values())
        return np.sum([held.sum(axis=0) for held in self.layers.values()], axis=0) / heads

    def plot(self, ax: Any = None) -> Any:
        """Draws the map and the text with matplotlib, and returns the axes."""
        return plot_shaded(self._layout(), ax)

    def _layout(self) -> ShadedLayout:
        return lay_out_kept(self.layers, self.share, self._start, self._passages, self._notes)

    def _repr_html_(self) -> str:
        return shaded_to_svg(self._layout(), "Kept tokens by layer and head")

    def __repr__(self) -> str:
        share = self.share
        return f"Kept({share.mean():.0%} of {len(share):,} tokens, in {len(self.layers)} layers)"
