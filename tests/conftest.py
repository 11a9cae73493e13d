import gc
import os
import signal
import sys
from pathlib import Path

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".cache/jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
gc.set_threshold(100_000)  # Tracing makes many objects, and collecting often costs 7% of the time.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("long"):
            item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A tiny model spends its time in LLVM's optimiser, so on a CPU only real models get that.

    TEST_OPTIMISED=1 gives it to every test.
    """
    import jax

    is_optimised = os.environ.get("TEST_OPTIMISED") or item.get_closest_marker("hub")
    is_on_cpu = os.environ["JAX_PLATFORMS"] == "cpu"
    jax.config.update("jax_disable_most_optimizations", is_on_cpu and not is_optimised)


def pytest_runtest_logreport(report):
    """Compiled kernels are mapped one by one, and past 65,530 maps Linux makes XLA abort."""
    maps = Path("/proc/self/maps")
    has_compiled = report.when == "call" and report.duration > 1
    if has_compiled and maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        sys.modules["jax"].clear_caches()
        gc.collect()


@pytest.fixture
def llm():
    """A small engine, which must have lost no page by the end of the test."""
    from tests.support import assert_no_page_lost, engine

    llm = engine()
    yield llm
    assert_no_page_lost(llm)


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)
