"""The native product computes equal last rows once, so a step's padding must be such rows."""

import jax
import numpy as np
import pytest

from jaxpaged.cache.step import StepKind
from jaxpaged.models.forward import advance, apply_head
from pallas_kernels import api
from tests.support import ids, padded_batch, paged, tiny

TOKENS, ROWS = 16, 4


def assert_repeat(rows, last):
    bits = np.asarray(rows).view(np.uint8)
    assert (bits[last:] == bits[last]).all()
    assert (bits[last - 1] != bits[last]).any()


@pytest.mark.parametrize(
    "name",
    [
        "gemma4-moe",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("gemma4-edge", "llama", "qwen3-moe")),
    ],
)
def test_padding_repeats_the_last_token_in_every_product(name, monkeypatch):
    operands = []

    def noting(product):
        return lambda x, *rest, **options: operands.append(x) or product(x, *rest, **options)

    for product in ("project", "project_grouped"):
        monkeypatch.setattr(api, product, noting(getattr(api, product)))

    @jax.jit
    def multiplied(model, kv, batch):
        hidden, _, _ = advance(model, kv, batch, StepKind("mixed"))
        apply_head(model, hidden.last, "native")
        return operands

    model = tiny(name)
    kv = paged(model, num_pages=8, backend="native").kv
    batch = padded_batch({0: ids(0, 2), 1: ids(1, 3)}, TOKENS, ROWS)
    *layers, head = multiplied(model, kv, batch)
    assert len(layers) >= 4 * len(model.layers)
    for x in layers:  # A token has a row for each of its experts.
        assert_repeat(np.reshape(x, (TOKENS, -1)), last=4)
    assert_repeat(head, last=1)
