"""A page policy of the user's own, as it was when its cache was made."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpaged.cache.retention.exact import KeepWindow, Retention, releases
from jaxpaged.cache.retention.pages import Pages, Pool, Probe
from jaxpaged.cache.spec import KVSpec
from jaxpaged.methods.top_pages import SinkWindow, TopPages
from jaxpaged.traced import Traced


class FrozenPolicy(Retention):
    """Compiled steps are looked up by policy, so this one is equal only to one that acts alike."""

    def __init__(
        self, policy: Retention, spec: KVSpec, group: str, page_size: int, width: int
    ) -> None:
        self.name, self.interval = type(policy).__name__, policy.interval
        self._init = Traced.of(lambda: jax.tree.map(jnp.asarray, policy.init()))
        pages = _example_pages(spec, group, page_size, width, policy.interval is not None)
        self._update = Traced.of(policy.update, jax.eval_shape(lambda: self._init()), pages)
        self.identity = self.name, self.interval, self._init.digest(), self._update.digest()

    def init(self) -> Any:
        return self._init()

    def update(self, state: Any, pages: Pages) -> tuple[Annotated[Array, "pages"], Any]:
        return self._update(state, pages._gathered())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenPolicy) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)


def frozen(policy: Retention, spec: KVSpec, group: str, page_size: int, width: int) -> Retention:
    """For rows of ``width`` pages. A policy that runs none of the user's code is left as it is."""
    has_named_score = type(policy) is TopPages and isinstance(policy.score, str)
    is_built_in = has_named_score or type(policy) in (KeepWindow, SinkWindow, FrozenPolicy)
    if is_built_in or not releases(policy, spec.windows[group]):
        return policy
    return FrozenPolicy(policy, spec, group, page_size, width)


def name_of(policy: Retention) -> str:
    return policy.name if isinstance(policy, FrozenPolicy) else type(policy).__name__


def _example_pages(spec: KVSpec, group: str, page_size: int, width: int, is_lossy: bool) -> Pages:
    """The shapes of ``Pages._gathered``."""

    def array(dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    probes = {}
    for index, layer in enumerate(spec.layers if is_lossy else ()):
        if layer.group == group:
            pool = array(jnp.float32, width, layer.kv_heads, page_size, layer.head_dim)
            queries = array(jnp.float32, 1, layer.q_heads, layer.head_dim)
            probes[index] = Probe(Pool(pool, pool), queries)
    number, by_page, window = array(jnp.int32), array(jnp.int32, width), spec.windows[group]
    return Pages(number, by_page, array(bool, width), page_size, window, by_page, number, probes)
