"""The page table of the recurrent layers. A row holds one page, which is its sequence's state.

That page spans a sequence of any length, so it always counts as partly filled, and is shared as
any last page is. But nothing is ever copied: a step reads one page, and may write another.
"""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from jaxpaged.cache.groups import STATE_SPAN, Recurrent
from jaxpaged.cache.retention.exact import KeepAll
from jaxpaged.cache.retention.pages import LayerView
from jaxpaged.cache.table.group import Group, Reservation, TableRows
from pallas_kernels import StateRows
from pallas_kernels.ragged import NOWHERE


class StateGroup(Group):
    """The rows and the allocator of the recurrent states."""

    @classmethod
    def of_size(cls, slots: int, pages: int) -> Group:
        return cls.create(Recurrent(), KeepAll(), slots, 1, pages, STATE_SPAN)

    def may_write(self, rows: TableRows, lengths: Array) -> Array:
        return jnp.ones(len(lengths), bool)

    def must_copy(
        self, rows: TableRows, lengths: Array, writing: Array, preallocated: bool
    ) -> Array:
        """Returns the rows that write their next state to another page.

        Others may be reading a shared page in the same step. And any step but an engine's may yet
        refuse the row for its results, and must then leave it as it was.
        """
        is_shared = self.tails(rows, lengths).others > 0
        return writing & (is_shared if preallocated else lengths > 0)

    def commit(
        self,
        slots: Array,
        reserved: Reservation,
        lengths: Array,
        views: Mapping[int, LayerView],
        tentative: Array | None = None,
    ) -> Group:
        rows = reserved.rows._replace(floor=lengths)  # A state cannot go back.
        return super().commit(slots, reserved._replace(rows=rows), lengths, views, tentative)


def plan_states(reserved: Reservation, before: Array, q_indptr: Array) -> StateRows:
    """Returns what the kernels read and write, for rows that had these lengths ``before``."""
    target = reserved.rows.pages[:, 0]
    source = jnp.where(reserved.copy_from == NOWHERE, target, reserved.copy_from)
    return StateRows(q_indptr, jnp.where(before > 0, source, NOWHERE), target)
