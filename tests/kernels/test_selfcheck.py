"""The checks on the kernels can themselves fail."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import Layer, api, attention, prep
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import (
    KernelMismatchError,
    check_kernels,
    compare_attention,
    make_case,
)
from pallas_kernels.mosaic import ops
from pallas_kernels.target import INTERPRETED
from tests.kernels.backends import LONG_ON_KERNELS, SLOW_ON_KERNELS

LAYER = {"q_heads": 2, "kv_heads": 1, "head_dim": 32, "window": 24, "page_size": 16}
LAYER |= {"dtype": jnp.bfloat16, "kv_dtype": jnp.bfloat16}


@pytest.mark.parametrize("backend", LONG_ON_KERNELS)
def test_passes_while_a_jit_is_tracing(backend):
    jax.jit(lambda: check_kernels(backend, **LAYER)).trace()


@pytest.mark.parametrize(("mode", "name"), [("decode", "decode"), ("invariant", "prefill")])
def test_names_a_kernel_whose_window_is_off_by_one(monkeypatch, mode, name):
    def broken(*args, window, **options):
        return attention(*args, window=window - (options["mode"] == mode), **options)

    monkeypatch.setattr(api, "attention", broken)
    with pytest.raises(KernelMismatchError, match=f"{name}'s output differs"):
        check_kernels("xla", **LAYER)


@pytest.mark.parametrize(
    "line", [127, 128]
)  # The second warpgroup's last, and the next tile's first.
def test_names_a_prefill_that_is_wrong_late_in_a_tile(monkeypatch, line):
    def broken(*args, **options):
        out, *rest = attention(*args, **options)
        return out.at[divmod(line, LAYER["q_heads"])].add(1, mode="drop"), *rest

    monkeypatch.setattr(api, "attention", broken)
    with pytest.raises(KernelMismatchError, match="prefill's output differs"):
        check_kernels("xla", **LAYER)


def test_names_a_cascade_that_drops_the_shared_pages(monkeypatch):
    layer = LAYER | {"window": None}
    check_kernels("xla", **layer)

    def broken(q, k, v, rows, *, shared, **options):
        if shared is not None:
            rows = rows._replace(first_visible=shared.pages * 16)
        return attention(q, k, v, rows, **options)

    monkeypatch.setattr(api, "attention", broken)
    with pytest.raises(KernelMismatchError, match="cascade's output differs"):
        check_kernels("xla", **layer)


@pytest.mark.parametrize("fault", ["no runs", "wrong layer"])
def test_names_a_kernel_that_ignores_runs_or_layers(monkeypatch, fault):
    def broken(q, k, v, rows, **options):
        if fault == "no runs":
            options["packed"] = None
        elif rows.layer is not None:
            rows = rows._replace(layer=Layer(jnp.int32(0), rows.layer.count))
        return attention(q, k, v, rows, **options)

    monkeypatch.setattr(api, "attention", broken)
    with pytest.raises(KernelMismatchError, match="packed attention's output differs"):
        check_kernels("xla", **LAYER)


def test_names_a_product_that_drops_a_slice(monkeypatch):
    project = api.project
    monkeypatch.setattr(api, "project", lambda x, *a, **k: project(x.at[:, 768:].set(0), *a, **k))
    with pytest.raises(KernelMismatchError, match="the matmul differs"):
        check_kernels("xla", **LAYER)


def test_names_a_prep_that_skips_the_rotation(monkeypatch):
    monkeypatch.setattr(api, "prep", lambda *args, rope, **options: prep(*args, **options))
    with pytest.raises(KernelMismatchError, match="prep's Q differs"):
        check_kernels("xla", **LAYER)


@pytest.mark.parametrize("backend", SLOW_ON_KERNELS)
def test_many_launches_in_one_scan(backend):
    q, *pools, rows = make_case([(15, 1), (3, 1)], 1, 1, 32)
    keys = np.stack([q, -q, 2 * q])

    def layer(pools, k):
        _, *pools, _ = prep(q, k, q, *pools, rows, backend=backend)
        return pools, attention(q, *pools, rows, scale=0.1, mode="decode", backend=backend)[:2]

    _, (out, lse) = jax.jit(lambda pools: jax.lax.scan(layer, pools, keys))(pools)
    for i, k in enumerate(keys):
        want = reference.attention(*reference.prep(q, k, q, *pools, rows), rows, scale=0.1)
        compare_attention("decode", (out[i], lse[i]), want)


def test_a_race_fails_the_run():
    def kernel(x, out, smem, barrier):
        plgpu.copy_gmem_to_smem(x, smem, barrier)
        out[...] = smem[...]  # Too early.
        plgpu.barrier_wait(barrier)

    def run():
        x, scratch = np.zeros(128, np.float32), (plgpu.SMEM((128,), jnp.float32), plgpu.Barrier())
        options = {"grid": {"x": 1}, "out_type": jax.typeof(x), "scratch_types": scratch}
        try:
            jax.jit(lambda: ops.launch(INTERPRETED, kernel, x, **options))().block_until_ready()
            jax.effects_barrier()
        finally:
            gpu_callbacks.reset_gpu_interpret_mode_state()

    # A failed callback poisons later ones on its thread.
    with (
        ThreadPoolExecutor(1) as thread,
        pytest.raises(Exception, match=r"(?i)found a race|race detected"),
    ):
        thread.submit(run).result()
