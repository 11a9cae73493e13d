"""Reads ``num_pages`` and ``retention``, which are one value or one for each group."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

from jaxpaged import validate
from jaxpaged.cache.rehearsal import check_policy, is_overruled
from jaxpaged.cache.retention.exact import KeepWindow, Retention, releases
from jaxpaged.cache.spec import GLOBAL, SLIDING, KVSpec
from jaxpaged.methods.top_tokens import Compressed, TopTokens
from jaxpaged.warning import warn

Policies = Retention | TopTokens | Mapping[str, Retention | TopTokens] | None


class CheckedPolicies(dict[str, Retention]):
    """Each group's policy. A cache made from these neither checks them nor warns of them again."""


def pages_by_group(spec: KVSpec, num_pages: int | Mapping[str, int]) -> dict[str, int]:
    sizes = _by_group(spec, "num_pages", num_pages, None)
    return {name: validate.integer(f"num_pages[{name!r}]", size) for name, size in sizes.items()}


def policies_by_group(spec: KVSpec, retention: Policies, page_size: int) -> CheckedPolicies:
    """Refuses a policy that cannot work, and warns of one that will not do what it says."""
    if isinstance(retention, CheckedPolicies):
        return retention
    default = KeepWindow()
    if isinstance(retention, TopTokens):
        retention = {GLOBAL: retention}
    given = _by_group(spec, "retention", default if retention is None else retention, default)
    # Compiled steps are looked up by policy, so a later change to the caller's must not reach it.
    policies = CheckedPolicies({group: copy.copy(policy) for group, policy in given.items()})
    for group, policy in given.items():
        if not isinstance(policy, TopTokens):
            _check(policies[group], spec, group, page_size)
        elif group == GLOBAL:
            policies[group] = Compressed(policy, policy.most_kept(spec))
        else:
            raise ValueError("TopTokens acts on global layers: a sliding layer keeps its window")

    for group in retention if isinstance(retention, Mapping) else ():
        if group not in policies:
            warn(
                f"retention[{group!r}] does nothing, because this model has no {group} layers: "
                f"its groups are {list(policies)}"
            )
    overruled = [g for g, policy in policies.items() if is_overruled(policy, spec, g, page_size)]
    for name in dict.fromkeys(type(policies[group]).__name__ for group in overruled):
        warn(
            f"{name} has interval=None, so it cannot drop a page that a query can see, and those "
            "pages are kept whatever it asks: give it an interval, such as 64"
        )
    return policies


def _check(policy: Retention, spec: KVSpec, group: str, page_size: int) -> None:
    if not isinstance(policy, Retention):
        raise TypeError(f"retention must be a policy, such as KeepAll(), not {policy!r}")
    if not isinstance(policy, Hashable):
        raise TypeError(f"{type(policy).__name__} needs a hash: use @dataclass(frozen=True)")
    if policy.interval is not None:
        validate.integer("a policy's interval", policy.interval)
    if (bound := policy.max_pages(spec.windows[group], page_size)) is not None:
        validate.integer("a policy's max_pages", bound)
    if releases(policy, spec.windows[group]):
        check_policy(policy, spec, group, page_size)


def _by_group(spec: KVSpec, name: str, value: Any, default: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(spec.windows, value)
    missing = default is None and spec.windows.keys() - value.keys()
    if missing or value.keys() - {SLIDING, GLOBAL}:
        raise ValueError(f"{name} names {list(value)}, but the groups are {list(spec.windows)}")
    return {group: value.get(group, default) for group in spec.windows}
