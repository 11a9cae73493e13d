import functools
from unittest import mock

import jax
import pytest

from jaxpaged.cache import backend
from jaxpaged.cache.pools import FORMATS
from jaxpaged.device import machine
from pallas_kernels.checks import selfcheck
from pallas_kernels.native import build
from tests.kernels.backends import ON_GPU
from tests.support import tiny

BF16 = FORMATS["bfloat16"]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(backend, "check_supported", lambda *_, **__: None)
    backend.prove_kernels.cache_clear()
    with machine.assume(machine.GPU):
        yield
    backend.prove_kernels.cache_clear()


def test_auto_checks_each_kernel_before_it_takes_pallas(gpu, monkeypatch):
    checked = []
    monkeypatch.setattr(selfcheck, "check_kernels", lambda _, **case: checked.append(case))
    assert backend.choose_backend("auto", tiny().kv_spec, 16, BF16) == "pallas"
    assert sorted((x["head_dim"], x["window"]) for x in checked) == [(256, 24), (512, None)]


def test_auto_warns_with_the_reason_and_takes_xla(gpu, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("decode is off by 3")

    monkeypatch.setattr(selfcheck, "check_kernels", fail)
    with pytest.warns(UserWarning, match="XLA backend.*decode is off by 3"):
        assert backend.choose_backend("auto", tiny().kv_spec, 16, BF16) == "xla"


def test_a_passing_failure_is_forgotten_and_a_success_is_remembered(gpu, monkeypatch):
    check = mock.Mock(side_effect=[RuntimeError("out of memory"), None, None])
    monkeypatch.setattr(selfcheck, "check_kernels", check)
    choose = functools.partial(backend.choose_backend, "auto", tiny().kv_spec, 16, BF16)
    with pytest.warns(UserWarning, match="out of memory"):
        assert choose() == "xla"
    assert [choose(), choose()] == ["pallas", "pallas"]
    assert check.call_count == 3  # The failure, and then once for each of the two kinds of layer.


def test_pallas_by_name_says_what_to_upgrade(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(ValueError, match=r"JAX 0\.11\.2 or later, which needs Python 3\.12"):
        backend.choose_backend("pallas", tiny().kv_spec, 16, BF16)


@pytest.mark.skipif(ON_GPU, reason="the native kernels are for a CPU")
def test_a_cpu_takes_the_native_kernels_or_warns_once_with_the_reason(tmp_path, monkeypatch):
    choose = functools.partial(backend.choose_backend, spec=tiny().kv_spec, page_size=16)
    assert choose("auto", pool_format=BF16) == "native"

    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setattr(build, "FOLDER", tmp_path / "lib")
    build.build(build.FOLDER, jax.ffi.include_dir())
    with pytest.warns(UserWarning, match="XLA backend.*no-compiler.*install GCC") as caught:
        assert [choose("auto", pool_format=BF16) for _ in range(2)] == ["xla", "xla"]
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r"backend='native' was not built.*no-compiler"):
        choose("native", pool_format=BF16)


def test_native_by_name_is_refused_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(ValueError, match="runs on a CPU, and JAX is using a GPU"):
        backend.choose_backend("native", tiny().kv_spec, 16, BF16)
