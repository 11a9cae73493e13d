"""Edits and Quest on each backend, pool dtype and page size, against the oracle."""

import jax.numpy as jnp
import pytest

from tests.kernels.backends import BACKEND, KERNELS, long
from tests.kernels.rounding import rounded
from tests.methods import oracle
from tests.methods.lookup import TOKENS, Lookup, layer
from tests.methods.scenarios import QUEST, check_compression, check_quest, halve
from tests.support import assert_logits, engine

pytestmark = pytest.mark.slow
FP8 = "float8_e4m3fn"
# Two banks of global layers, a sliding layer, and one that reads another's pool.
UNEVEN = layer(2), layer(1, window=24), layer(4), layer(2, donor=0), layer(2)
# A key whose last float32 bits differ from the oracle's may be stored one step away. The Pallas
# kernels also round their weights and outputs to bfloat16.
CASES = [
    ("xla", "float32", 5, UNEVEN, 1e-3),
    pytest.param(BACKEND, "float32", 1, UNEVEN, 1e-3, marks=pytest.mark.long),
    pytest.param(BACKEND, "bfloat16", 16, [layer(2)], 1e-2, marks=pytest.mark.long),
    (BACKEND, "int4", 16, [layer(2)], 1e-2),
    pytest.param(BACKEND, FP8, 16, [layer(2)], 1e-2, marks=pytest.mark.long),
    pytest.param(BACKEND, "int8", 5, UNEVEN, 1e-2, marks=pytest.mark.long),
    pytest.param("xla", "int4", 16, [layer(2)], 1e-2, marks=pytest.mark.long),
    pytest.param(KERNELS, "int8", 16, [layer(2)], 3e-2, marks=pytest.mark.long),
    pytest.param("xla", FP8, 16, [layer(2)], 1e-2, marks=pytest.mark.long),
    (KERNELS, "bfloat16", 16, [layer(2)] * 2, 3e-2),
    pytest.param(KERNELS, FP8, 16, [layer(2)], 3e-2, marks=pytest.mark.long),
]


@pytest.mark.parametrize("sparse", [None, long(QUEST)], ids=["compression", "quest"])
@pytest.mark.parametrize(("backend", "kv_dtype", "page_size", "layers", "atol"), CASES)
def test_it_equals_the_oracle(backend, kv_dtype, page_size, layers, atol, sparse):
    model, sizes = Lookup(*layers), {"num_pages": 160 // page_size, "max_len": 80, "max_seqs": 1}
    options = {"backend": backend, "kv_dtype": kv_dtype, "page_size": page_size, "sparse": sparse}
    llm = engine(model, chunk_size=64, **options, **sizes)
    is_scaled = kv_dtype in (FP8, "int8", "int4")
    store = (lambda x: rounded(x, kv_dtype)) if is_scaled else jnp.dtype(kv_dtype)
    how = {"store": store, "page_size": page_size}
    if backend == KERNELS:
        how["query"] = jnp.bfloat16
    (check_quest if sparse else check_compression)(llm, model, atol, **how)


def test_a_deterministic_engine_transforms_its_narrower_sliding_rows():
    """Its steps are shorter than ``chunk_size``, and its rows are only as wide as they need."""
    model = Lookup(layer(1, window=24))
    context = engine(model, deterministic=True, chunk_size=128).context(TOKENS[:50])
    context.transform(halve)
    want = oracle.logits(TOKENS[:51], [(50, halve)], model)
    assert_logits(context.extend(TOKENS[50:51]), want[50])
