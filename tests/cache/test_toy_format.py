"""A new pool format is one file. This one is made here, and the package has never heard of it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.cache.protocols import KeysValues, PoolFormat
from tests.methods import oracle
from tests.methods.lookup import DIM, TOKENS, Lookup, layer
from tests.methods.scenarios import QUEST, check_compression, check_quest
from tests.support import assert_logits, engine, paged


class Stored(NamedTuple):
    codes: jax.Array  # The keys, and then the values.
    key_scales: jax.Array
    value_scales: jax.Array


@dataclasses.dataclass(frozen=True)
class ScaledInt8(PoolFormat):
    """Eight bits a number, with one scale for each token and head."""

    name, dtype = "scaled-int8", np.dtype("float32")

    def encode(self, keys, values):
        scales = [abs(x).max(axis=-1) / 127 for x in (keys, values)]
        codes = [
            x / jnp.maximum(s, 1e-30)[..., None]
            for x, s in zip((keys, values), scales, strict=True)
        ]
        return Stored(jnp.concatenate(codes, axis=-1).round().astype(jnp.int8), *scales)

    def decode(self, stored):
        keys, values = jnp.split(stored.codes, 2, axis=-1)
        return KeysValues(
            keys * stored.key_scales[..., None], values * stored.value_scales[..., None]
        )


def rounded(x):
    """What the format does to a vector, for the oracle."""
    step = np.maximum(abs(x).max(axis=-1, keepdims=True), 1e-30) / 127
    return np.round(x / step) * step


MODEL, SIZES = Lookup(layer(2)), {"num_pages": 10, "max_len": 80, "max_seqs": 1, "chunk_size": 64}
ATOL = 1e-2  # A number that lies half way between two codes may be stored as either.


def toy_engine(**options):
    return engine(MODEL, kv_dtype=ScaledInt8(), backend="xla", **SIZES, **options)


def test_it_takes_less_memory_and_forks_rewinds_and_restores(tmp_path):
    llm, wanted = toy_engine(), oracle.logits(TOKENS[:60], [], MODEL, store=rounded)
    assert abs(wanted - oracle.logits(TOKENS[:60], [], MODEL)).max() > 2 * ATOL
    context = llm.context(TOKENS[:41])
    assert context.nbytes == 3 * 16 * 2 * (2 * DIM + 8)
    assert llm.settings["kv_dtype"] == "scaled-int8"
    context.fork().extend(TOKENS[100:110])  # Which must copy the page that they share.
    context.save(tmp_path)
    context.rewind(30)
    assert_logits(context.extend(TOKENS[30:60], all_logits=True), wanted[30:], ATOL)
    assert_logits(llm.restore(tmp_path).extend(TOKENS[41:60], all_logits=True), wanted[41:], ATOL)
    with pytest.raises(jp.CheckpointError, match="kv_dtype=scaled-int8"):
        engine(MODEL).restore(tmp_path)


@pytest.mark.long
def test_every_kind_of_method_works_on_it(tmp_path):
    check_compression(toy_engine(), MODEL, ATOL, tmp_path, store=rounded)
    check_quest(toy_engine(sparse=QUEST), MODEL, ATOL, store=rounded)

    policy = jp.TopPages(2, lambda pages: pages.values[0].sum(axis=(1, 2, 3)))
    driver = paged(MODEL, dtype=ScaledInt8(), backend="xla", retention=policy)
    driver.feed(0, TOKENS[:64])
    values = rounded(np.float64(MODEL.table[...][0, 2, np.array(TOKENS[:48]), :2]))
    best = values.reshape(3, -1).sum(axis=1).argmax()
    assert driver.kv.read(0, 0).positions[:32:16].tolist() == [16 * best, 48]


def test_a_backend_that_has_no_kernel_for_it_says_so():
    with pytest.raises(ValueError, match="native backend cannot read pools of scaled-int8"):
        engine(MODEL, kv_dtype=ScaledInt8(), backend="native")
    with pytest.warns(UserWarning, match="slower XLA backend.*scaled-int8"):
        assert engine(MODEL, kv_dtype=ScaledInt8(), backend="auto").backend == "xla"
