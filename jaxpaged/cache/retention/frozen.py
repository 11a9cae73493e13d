"""Takes in a page policy of the user's own: checks it, and fixes it as it is at that moment."""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpaged.cache.protocols import KeysValues, Retention
from jaxpaged.cache.registry import is_registered
from jaxpaged.cache.retention.exact import releases
from jaxpaged.cache.retention.pages import LayerView, Pages
from jaxpaged.cache.spec import KVSpec
from jaxpaged.traced import Traced

_TRIAL_PAGES = 2**14  # The most pages of the made-up sequence that an exact policy is tried on,
_TRIAL_LENGTHS = 64  # and the number of lengths at which it is asked.


class FrozenPolicy(Retention):
    """A traced policy. It equals only one that acts alike, since steps are looked up by policy."""

    def __init__(self, policy: Retention, example: Pages) -> None:
        self.name, self.interval = type(policy).__name__, policy.interval
        self._init = Traced.of(lambda: jax.tree.map(jnp.asarray, policy.init()))
        state = jax.eval_shape(lambda: self._init())
        self._update = Traced.of(functools.partial(_checked_update, policy), state, example)
        self.identity = self.name, self.interval, self._init.digest(), self._update.digest()

    def init(self) -> Any:
        return self._init()

    def update(self, state: Any, pages: Pages) -> tuple[Annotated[Array, "pages"], Any]:
        return self._update(state, pages._gathered())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenPolicy) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)


def freeze_policy(
    policy: Retention, spec: KVSpec, group: str, page_size: int, width: int
) -> Retention:
    """Traces a policy for rows of ``width`` pages, unless it runs none of the user's code."""
    if is_registered(policy) or not releases(policy, spec.groups[group].window):
        return policy
    array, views = jax.ShapeDtypeStruct, {}
    for index, layer in enumerate(spec.layers):
        if layer.group == group and policy.interval is not None:
            pool: Any = array((width, layer.kv_heads, page_size, layer.head_dim), jnp.float32)
            queries: Any = array((1, layer.q_heads, layer.head_dim), jnp.float32)
            bias: Any = array(pool.shape[:3], jnp.float32)
            sinks: Any = array((layer.q_heads,), jnp.float32) if layer.has_sinks else None
            views[index] = LayerView(KeysValues(pool, pool), queries, bias, sinks=sinks)
    shapes = functools.partial(_made_up_pages, spec, group, page_size, width, 1)
    return FrozenPolicy(policy, jax.eval_shape(shapes).replace(_views=views))


def name_of(policy: Retention) -> str:
    return policy.name if isinstance(policy, FrozenPolicy) else type(policy).__name__


def is_overruled(policy: Retention, spec: KVSpec, group: str, page_size: int) -> bool:
    """Returns whether a policy with no interval asks to drop a page that a query can see."""
    if policy.interval is not None or is_registered(policy):
        return False
    window = spec.groups[group].window
    bound = policy.max_pages(window, page_size) or _TRIAL_PAGES
    width = min(2 * bound, _TRIAL_PAGES, -(-spec.max_positions // page_size))
    lengths = np.geomspace(1, min(width * page_size, spec.max_positions), _TRIAL_LENGTHS)

    def update(state: Any, length: Array) -> tuple[Any, Array]:
        pages = _made_up_pages(spec, group, page_size, width, length)
        wanted, state = _checked_update(policy, state, pages)
        return state, pages.visible() & ~wanted

    def trial() -> Array:
        state = jax.tree.map(jnp.asarray, policy.init())
        return jax.lax.scan(update, state, jnp.int32(lengths.round()))[1].any()

    try:
        with jax.ensure_compile_time_eval():  # A cache may be created under `jit`.
            return bool(jax.jit(trial)())
    except Exception:
        if releases(policy, window):
            raise
        return True  # It reads keys, say. But this group never runs it, so the cache works.


def _made_up_pages(spec: KVSpec, group: str, page_size: int, width: int, length: Any) -> Pages:
    """Returns a sequence that holds all of its pages, and has no keys or values to read."""
    ids = jnp.arange(width)
    resident = ids * page_size < length
    return Pages(
        length=jnp.int32(length),
        starts=jnp.where(resident, ids * page_size, 0),
        resident=resident,
        page_size=page_size,
        _group=spec.groups[group],
        _ids=ids,
        _row=jnp.int32(0),
        _views={},
    )


def _checked_update(policy: Retention, state: Any, pages: Pages) -> tuple[Array, Any]:
    wanted, new_state = policy.update(state, pages)
    got, want = jax.tree.map(
        lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}",
        ((wanted, new_state), (pages.resident, state)),
    )
    if got != want:
        name = name_of(policy)
        raise ValueError(f"{name}.update must return a mask and a state like {want}: got {got}")
    return wanted, new_state
