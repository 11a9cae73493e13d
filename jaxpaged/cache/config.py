"""What a cache stores and keeps, checked once from the arguments of ``LLM`` or ``PagedKV``."""

import copy
import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, Self

from jaxpaged import validate
from jaxpaged.cache.groups import GLOBAL, RECURRENT, SLIDING, STATE_SPAN
from jaxpaged.cache.layer_specs import Rope
from jaxpaged.cache.limits import UNBOUNDED, Limits, limits_of, period_of
from jaxpaged.cache.pools import KvDtype, resolve_format
from jaxpaged.cache.pools.arrays import count_bytes, pool_shapes
from jaxpaged.cache.pools.latent import LatentFormat
from jaxpaged.cache.protocols import (
    Compression,
    Method,
    PoolFormat,
    Retention,
    Rewrite,
    SparseAttention,
    Step,
)
from jaxpaged.cache.retention.exact import KeepWindow
from jaxpaged.cache.retention.frozen import is_overruled, name_of
from jaxpaged.cache.spec import KVSpec
from jaxpaged.warning import warn

Policies = Retention | Method | Mapping[str, Retention | Method] | None


@dataclasses.dataclass(frozen=True)
class CacheConfig:
    """A model's layers, the format of their pages, and the methods that act on them."""

    spec: KVSpec
    page_size: int
    pool_format: PoolFormat
    policies: dict[str, Retention]  # By group.
    method: Method | None  # The `retention` that edits tokens, if there is one.
    sparse: SparseAttention | None

    @classmethod
    def checked(
        cls,
        spec: KVSpec,
        *,
        page_size: int,
        kv_dtype: KvDtype,
        retention: Policies,
        sparse: SparseAttention | None,
    ) -> Self:
        """Refuses a method that cannot work, and warns of one that will not do what it says."""
        page_size = validate.integer("page_size", page_size)
        policies, method = _read_retention(spec, retention, page_size)
        config = cls(
            spec=spec,
            page_size=page_size,
            pool_format=format_for(spec, kv_dtype),
            policies=policies,
            method=method,
            sparse=_read_sparse(spec, sparse, policies, method),
        )
        turns_often = any(isinstance(x, Compression) and x.rerotate for x in config.periodic_steps)
        if turns_often and config.pool_format.has_coarse_keys:
            warn(
                f"rerotate rounds the kept keys again at every interval, and in "
                f"{config.pool_format.name} those errors soon add up: hold the keys in int8"
            )
        return config

    @property
    def compresses(self) -> bool:
        """Whether ``method`` drops tokens."""
        return _compresses(self.method)

    @functools.cached_property
    def periodic_steps(self) -> tuple[Step, ...]:
        """The edits that ``method`` makes at an interval."""
        return tuple(filter(period_of, self.method.steps if self.method else ()))

    @property
    def period(self) -> int | None:
        """The interval of ``periodic_steps``, if there are any."""
        return period_of(self.periodic_steps[0]) if self.periodic_steps else None

    @functools.cached_property
    def limits(self) -> Limits:
        """The bounds on a sequence just after ``periodic_steps`` were due."""
        each = [limits_of(x, self.spec, self.page_size) for x in self.periodic_steps]
        return Limits(*map(min, zip(*each, strict=True))) if each else Limits()

    def max_pages(self, group: str) -> int | None:
        """Returns the most pages that a sequence holds as it grows, or None for no bound."""
        if group == RECURRENT:
            return 1
        if group == GLOBAL and self.limits.most_kept < UNBOUNDED:
            return self._pages_by_next_edit(self.limits.room)
        return self.policies[group].max_pages(self.spec.groups[group].window, self.page_size)

    def row_width(self, group: str, max_len: int, chunk_size: int) -> int:
        """Returns the most pages that a sequence or its longest head spans, even within a step."""
        if group == RECURRENT:
            return 1
        whole = -(-max_len // self.page_size)
        if group == GLOBAL and self.limits.most_kept < UNBOUNDED:
            return min(whole, self._pages_by_next_edit(self.limits.most_kept))
        if (bound := self.max_pages(group)) is None:
            return whole
        # A lossy method's bound already covers all that it lets a step append.
        is_lossy = self.policies[group].interval
        return min(whole, int(bound) + (0 if is_lossy else -(-(chunk_size - 1) // self.page_size)))

    def tokens_per_page(self, group: str) -> int:
        """Returns how many positions one of a group's pages stands for."""
        return STATE_SPAN if group == RECURRENT else self.page_size

    def _pages_by_next_edit(self, kept: int) -> int:
        return -(-(kept + (self.period or 0)) // self.page_size) + 1

    def page_shape(self, layer: int) -> tuple[int, int, int]:
        """Returns the shape of the keys in one page of a layer, on each device."""
        return self.spec.bank(layer).device_heads, self.page_size, self.spec.layers[layer].head_dim

    @functools.cached_property
    def page_bytes(self) -> dict[str, int]:
        """The bytes of one page in all of each group's pools, on each device."""

        def of_layer(layer: int) -> int:
            return count_bytes(pool_shapes(self.pool_format, self.page_shape(layer)))

        sizes = {group: sum(map(of_layer, self.spec.owners(group))) for group in self.policies}
        return sizes | {RECURRENT: count_bytes(self.spec.states)} if self.spec.states else sizes

    def pool_bytes(self, pages: Mapping[str, int]) -> int:
        """Returns the bytes of that many pages of each group, on each device."""
        return sum(count * self.page_bytes[group] for group, count in pages.items())

    @property
    def outruns_positions(self) -> bool:
        """Whether keys are moved so often that a sequence may pass the model's last position."""
        moving = (x for x in self.periodic_steps if isinstance(x, Compression) and x.rerotate)
        kept = min(
            (limits_of(x, self.spec, self.page_size).most_kept for x in moving), default=None
        )
        return kept is not None and kept + (self.period or 0) <= self.spec.max_positions

    def rope_positions(self, max_len: int) -> dict[Rope, int]:
        """Returns the length of each RoPE table.

        Sliding layers never move their keys, so their tables must reach ``max_len``. That is
        sound past the model's last position, since only distances within the window matter.
        """
        sliding = {x.rope for x in self.spec.layers if x.window and self.outruns_positions}
        known = min(max_len, self.spec.max_positions)
        return {rope: max_len if rope in sliding else known for rope in self.spec.ropes}

    def table_bytes(self, pages: Mapping[str, int], slots: int, max_len: int, chunk: int) -> int:
        """Returns the bytes of the page table, its allocators and the RoPE tables."""
        entries = sum(slots * self.row_width(g, max_len, chunk) + n for g, n in pages.items())
        angles = sum(n * len(rope.frequencies) for rope, n in self.rope_positions(max_len).items())
        return 8 * (entries + angles)


def format_for(spec: KVSpec, kv_dtype: KvDtype) -> PoolFormat:
    """Returns the format in which a model's pools hold a ``kv_dtype``."""
    named = resolve_format(kv_dtype)
    return LatentFormat(named) if spec.is_latent and not isinstance(named, LatentFormat) else named


def check_method(
    method: Any, spec: KVSpec, policies: Mapping[str, Retention], sparse: SparseAttention | None
) -> None:
    """Raises if ``method`` cannot edit the sequences of a cache with these other methods."""
    if not isinstance(method, Method):
        raise TypeError(
            f"compress takes a method that chooses tokens, not {type(method).__name__}: "
            "docs/compression.md lists them"
        )
    for step in method.steps:
        if isinstance(step, Compression):
            check_compressible(type(step).__name__, spec, policies, sparse)
        else:
            check_rewritable(spec)


def check_rewritable(spec: KVSpec) -> None:
    """Raises ``ValueError`` unless the model has keys and values for a transform to replace."""
    if spec.is_latent:
        raise ValueError(
            "a transform replaces keys and values apart, but latent attention stores one vector "
            "for both: change the keys of ctx.past(), and serve that with llm.context(past=...)"
        )
    if not spec.groups:
        raise ValueError("a transform acts on attention, and all of this model's layers recur")


def check_compressible(
    name: str, spec: KVSpec, policies: Mapping[str, Retention], sparse: SparseAttention | None
) -> None:
    """Raises ``ValueError`` unless what has that ``name`` can choose among this cache's tokens."""
    if GLOBAL not in spec.groups:
        kinds = " or ".join(spec.group_names)
        raise ValueError(f"{name} acts on global layers, and all of this model's are {kinds}")
    if policies[GLOBAL].interval is not None:
        raise ValueError(
            f"the global layers drop whole pages under {name_of(policies[GLOBAL])}, so their "
            "tokens cannot be compressed too: leave out that retention"
        )
    if sparse is not None:
        raise ValueError(
            f"{type(sparse).__name__} evicts nothing, so it rules out compress: leave out sparse="
        )


def pages_by_group(spec: KVSpec, num_pages: int | Mapping[str, int]) -> dict[str, int]:
    """Reads a ``num_pages`` argument, which is one number or one for each group.

    It has the recurrent group only where that is named, or is the model's only one.
    """
    sizes = _by_group(spec, "num_pages", num_pages, None)
    if isinstance(num_pages, Mapping):
        sizes |= {RECURRENT: num_pages[RECURRENT]} if spec.states and RECURRENT in num_pages else {}
    elif not spec.groups:
        sizes[RECURRENT] = num_pages
    return {name: validate.integer(f"num_pages[{name!r}]", size) for name, size in sizes.items()}


def _read_retention(
    spec: KVSpec, retention: Policies, page_size: int
) -> tuple[dict[str, Retention], Method | None]:
    default, method, policies = KeepWindow(), None, {}
    for group, policy in retention.items() if isinstance(retention, Mapping) else ():
        if group == RECURRENT:
            raise ValueError(
                f"retention[{group!r}] cannot be {policy!r}: a recurrent layer has one state, and "
                "no pages or tokens to choose among"
            )
        steps = policy.steps if isinstance(policy, Method) else ()
        if any(isinstance(x, Rewrite) for x in steps) and {group, *spec.groups} != {GLOBAL}:
            raise ValueError(
                f"a transform acts on every layer, and not only on the {group} ones: make it the "
                "whole retention, and let its function choose by layer"
            )
    if not spec.groups and retention is not None:
        raise ValueError("a retention acts on attention, and all of this model's layers recur")
    if isinstance(retention, Method) and not _compresses(retention):  # It acts on every group.
        method, retention = retention, None
    elif isinstance(retention, Method):
        retention = {GLOBAL: retention}
    given = _by_group(spec, "retention", default if retention is None else retention, default)
    for group, policy in given.items():
        if not isinstance(policy, Method):
            _check_policy(policy, spec.groups[group].window, page_size)
            # Programs are looked up by policy, so a later change to the caller's must not reach it.
            policies[group] = copy.copy(policy)
        elif group == GLOBAL:
            policies[group], method = default, policy
        else:
            raise ValueError(
                f"{type(policy).__name__} acts on global layers: a {group} layer keeps its window"
            )

    for group in retention if isinstance(retention, Mapping) else ():
        if group not in policies:
            warn(
                f"retention[{group!r}] does nothing, because this model has no {group} layers: "
                f"its groups are {list(policies)}"
            )
    overruled = [x for group, x in policies.items() if is_overruled(x, spec, group, page_size)]
    for name in dict.fromkeys(map(name_of, overruled)):
        warn(
            f"{name} has interval=None, so it cannot drop a page that a query can see, and those "
            "pages are kept whatever it asks: give it an interval, such as 64"
        )
    if method is not None:
        _check_retained_method(method, spec, page_size)
    return policies, method


def _compresses(method: Method | None) -> bool:
    return method is not None and any(isinstance(step, Compression) for step in method.steps)


def _check_retained_method(method: Method, spec: KVSpec, page_size: int) -> None:
    if len(periods := set(filter(None, map(period_of, method.steps)))) > 1:
        raise ValueError(f"a retention acts at one interval, but this one has {sorted(periods)}")
    for step in method.steps:
        if isinstance(step, Rewrite):
            check_rewritable(spec)
        limits_of(step, spec, page_size)  # Which refuses budgets that do not suit the model.
        score = getattr(step, "score", None)
        if period_of(step) and getattr(score, "probes", None):
            raise ValueError(
                f'{score} runs probes after a prompt, so its interval must be "prompt"'
            )


def _check_policy(policy: Any, window: int | None, page_size: int) -> None:
    if not isinstance(policy, Retention):
        raise TypeError(f"retention must be a policy, such as KeepAll(), not {policy!r}")
    if not isinstance(policy, Hashable):
        raise TypeError(f"{type(policy).__name__} needs a hash: use @dataclass(frozen=True)")
    if policy.interval is not None:
        validate.integer("a policy's interval", policy.interval)
    if (bound := policy.max_pages(window, page_size)) is not None:
        validate.integer("a policy's max_pages", bound)


def _read_sparse(
    spec: KVSpec, sparse: Any, policies: Mapping[str, Retention], method: Method | None
) -> SparseAttention | None:
    if sparse is None:
        return None
    validate.instance("sparse", sparse, SparseAttention, "a method of sparse attention")
    if not sparse.layers(spec):
        warn(f"{sparse} does nothing, since this model has no global layer after its dense ones")
        return None
    if any(spec.layers[i].group != GLOBAL for i in sparse.layers(spec)):
        raise ValueError(f"{sparse} names a layer that is not global, which must keep its window")
    if _compresses(method) or policies[GLOBAL].interval is not None:
        raise ValueError(
            f"{type(sparse).__name__} evicts nothing, so its layers take no lossy retention: "
            "use one or the other"
        )
    return sparse


def _by_group(spec: KVSpec, name: str, value: Any, default: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(spec.groups, value)
    missing = default is None and spec.groups.keys() - value.keys()
    if missing or value.keys() - {SLIDING, GLOBAL, RECURRENT, *spec.groups}:
        raise ValueError(f"{name} names {list(value)}, but the groups are {spec.group_names}")
    return {group: value.get(group, default) for group in spec.groups}
