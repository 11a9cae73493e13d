"""Derives again, on the host, all that a page table stores, and compares."""

import jax
import numpy as np

from jaxpaged.cache.groups import RECURRENT
from jaxpaged.cache.table.group import Group
from jaxpaged.cache.table.page_table import PageTable
from pallas_kernels.ragged import NOWHERE


def check_table(table: PageTable) -> None:
    table = jax.device_get(table)
    lengths = np.asarray(table.lengths)
    _require((lengths >= 0) & (lengths <= table.max_len), "a length is outside 0..max_len", "slot")
    for name, group in table.groups.items():
        _check_rows(f"{name} group", group, lengths)
        _check_allocator(f"{name} group", group)
    if states := table.groups.get(RECURRENT):
        _require(states.rows.floor == lengths, "a recurrent state is of another length", "slot")


def _check_rows(name: str, group: Group, lengths: np.ndarray) -> None:
    pages, logical, count, floor = map(np.asarray, group.rows[:4])
    used = np.arange(group.width) < count[:, None]
    end = -(-lengths // group.page_size)
    oldest = group.spec.first_visible(lengths)
    if group.policy.interval is not None:
        oldest = np.maximum(lengths - 1, 0)  # A lossy policy owes only the newest page.
    first, lowest = oldest // group.page_size, np.zeros_like(end)
    if (packing := group.rows.packing) is not None:
        first = np.where(packing.length > 0, end - count, first)
        lowest = np.minimum(first, 0)  # A past may have more keys than positions.
        filled = count * group.page_size - -lengths % group.page_size
        sound = (packing.vacant >= 0) & (packing.vacant <= filled[:, None, None])
        _require(sound, f"{name}: a head has more vacant offsets than its row", "slot")
        room = packing.vacant.min(axis=(1, 2)) // group.page_size * group.page_size
        fits = (packing.packed.min(axis=(1, 2)) >= 0) & (packing.packed.mean(axis=(1, 2)) <= room)
        _require(fits, f"{name}: the packed tokens overrun the vacant pages", "slot")
        _require(packing.length <= floor, f"{name}: a floor is below its compression", "slot")
    for holds, broken in (
        (((pages != NOWHERE) == used) & ((logical != NOWHERE) == used), "a row is not left-packed"),
        (
            ~used | ((pages >= 0) & (pages < len(group.allocator.refs))),
            "a page is outside the pool",
        ),
        (
            ~used | ((logical >= lowest[:, None]) & (logical < end[:, None])),
            "a page is outside its sequence",
        ),
        (~used[:, 1:] | (np.diff(logical) > 0), "a row's pages are out of order"),
        (~used[:, 1:] | (np.diff(np.sort(pages)) > 0), "a row holds one page twice"),
        ((floor >= 0) & (floor <= lengths), "a floor is outside its sequence"),
        (
            (used & (logical >= first[:, None])).sum(axis=1) == end - first,
            "a page that the next query sees is not resident",
        ),
    ):
        _require(holds, f"{name}: {broken}", "slot")


def _check_allocator(name: str, group: Group) -> None:
    refs, stack, free = map(np.asarray, group.allocator)
    pages = np.asarray(group.rows.pages)
    holders = np.bincount(pages[pages != NOWHERE], minlength=len(refs))
    _require(refs == holders, f"{name}: a reference count differs from the rows", "page")
    listed = stack[:free]
    _require((listed >= 0) & (listed < len(refs)), f"{name}: a free id is not a page", "entry")
    once = np.bincount(listed, minlength=len(refs)) == (holders == 0)
    _require(once, f"{name}: the free stack must list each unheld page once, and no other", "page")


def _require(holds: np.ndarray | jax.Array, broken: str, unit: str) -> None:
    if not holds.all():
        raise AssertionError(f"{broken} ({unit} {np.argwhere(~holds)[0, 0]})")
