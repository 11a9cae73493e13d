import jax
import numpy as np
import pytest

from jaxpaged.cache import backend
from pallas_kernels import selfcheck
from tests.support import tiny

BF16 = np.dtype(jax.numpy.bfloat16)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(backend, "check_supported", lambda *_, **__: None)
    backend.why_not.cache_clear()
    yield
    backend.why_not.cache_clear()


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


def test_pallas_by_name_says_what_to_upgrade(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(ValueError, match=r"JAX 0\.11\.2 or later, which needs Python 3\.12"):
        backend.choose_backend("pallas", tiny().kv_spec, 16, BF16)
