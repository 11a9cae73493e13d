"""Saves and restores the past that a context starts from. See docs/formats.md."""

import collections
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpaged import validate
from jaxpaged.api.saving.named import Arrays, int32s, like, named
from jaxpaged.cache.config import CacheConfig
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.past.checks import check_past
from jaxpaged.cache.past.paged import PagedPast
from jaxpaged.cache.past.value import Past
from jaxpaged.cache.pools.arrays import pool_shapes
from jaxpaged.cache.protocols import Pool
from jaxpaged.io.saved.archive import Archive


class Described(NamedTuple):
    """The manifest's ``past``. The defaults stand for none."""

    length: int = 0
    rope_offset: int = 0
    dropped: int = 0
    surplus: int = 0
    tokens: dict[str, int] = {}  # noqa: RUF012 (never changed)
    by_head: bool = False
    biased: bool = False

    @property
    def most_tokens(self) -> int:
        return max(self.tokens.values(), default=0)


def describe(past: PagedPast) -> dict[str, Any]:
    return Described(
        length=past.length,
        rope_offset=past.rope_offset,
        dropped=past.dropped,
        surplus=past.surplus,
        tokens={str(i): len(x.bias) for i, x in past.layers.items()},
        by_head=past.is_by_head,
        biased=past.has_bias,
    )._asdict()


def described(archive: Archive) -> Described:
    past = Described(**archive.contents.get("past", {}))
    for name, count in [("length", past.length), ("surplus", past.surplus), *past.tokens.items()]:
        validate.integer(f"the past's {name}", count, least=0)
    return past


def length_of(archive: Archive) -> int:
    """Returns the position of a saved context's next token."""
    return described(archive).length + len(archive.contents["tokens"])


def arrays(past: PagedPast) -> Arrays:
    return named("past", past.layers) | named("past_recurrent", past.states)


def restore(
    config: CacheConfig, archive: Archive, saved: Arrays
) -> tuple[Past, dict[int, Pool]] | None:
    """Returns any saved past, and its vectors as they are stored."""
    if not (own := described(archive)).length:
        return None
    spec, fields = config.spec, collections.defaultdict[str, Any](dict)
    for layer in (i for group in spec.groups for i in spec.owners(group)):
        shape = own.tokens[str(layer)], spec.layers[layer].kv_heads
        shapes = {
            "stored": pool_shapes(config.pool_format, (*shape, spec.layers[layer].head_dim)),
            "bias": jax.ShapeDtypeStruct(shape, np.float32),
            "positions": int32s(*shape),
            "rotations": int32s(*shape),
        }
        found = like(f"past_{layer}", saved, shapes)
        found["keys"], found["values"] = config.pool_format.decode(found["stored"])
        found["positions"] = found["positions"] if own.by_head else found["positions"][:, 0]
        for name, array in found.items():
            fields[name][layer] = array
    fields["rotations"] = {i: fields["rotations"][i] for i in spec.owners(GLOBAL)}
    stored, states = fields.pop("stored", {}), like("past_recurrent", saved, spec.states)
    past = Past(
        keys=fields["keys"],
        values={} if spec.is_latent else fields["values"],
        bias=fields["bias"],
        positions=fields["positions"],
        length=own.length,
        rope_offset=own.rope_offset,
        rotations=fields["rotations"],
        states=states,
    )
    return check_past(past, spec.layers), stored


def with_bias(pool: Pool, bias: Any) -> Pool:
    """Returns a pool with its bias as one more array, so that it is saved as the others are."""
    return _biased(pool._fields)(*pool, bias)


@functools.cache
def _biased(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("BiasedPool", [*fields, "bias"])
