import shutil

import pytest

from jaxpaged.cache import backend
from jaxpaged.cli import main
from pallas_kernels import selfcheck
from tests.support import DATA


def plan(capsys, model, *flags):
    assert main(["plan", str(model), *flags]) == 0
    return {line[:14].strip(): line[14:].split() for line in capsys.readouterr().out.splitlines()}


def test_plan_needs_only_the_config(tmp_path, capsys):
    shutil.copy(DATA.parents[1] / "experiments/gemma4-12b.config.json", tmp_path / "config.json")
    flags = ["--max-len", "32768", "--max-seqs", "8", "--dtype", "bfloat16", "--chunk-size", "512"]
    rows = plan(capsys, tmp_path, *flags)
    assert rows["weights"][4].startswith("11,90")  # The published 11.91 B.
    # 40 layers of 8 heads of 256 are 5 MiB a page, and 8 windows and a chunk are 552 pages.
    assert rows["sliding pool"][:5] == ["2.7", "GiB", "80.0", "GiB", "552"]
    assert rows["global pool"][:5] == ["4.0", "GiB", "4.0", "GiB", "16,384"]
    assert rows["total"] == ["28.9", "GiB", "106.2", "GiB"]
    # On 4 devices the 8 sliding KV heads are split, and the one global head is on each.
    rows = plan(capsys, tmp_path, *flags, "--devices", "4")
    assert [rows[name][0] for name in ("weights", "sliding pool", "global pool")] == [
        "5.5",
        "690.0",
        "4.0",
    ]


def test_layers_that_share_kv_take_no_pool(capsys):
    rows = plan(capsys, DATA / "gemma4-edge", "--max-len", "64")
    assert (rows["sliding pool"][-2], rows["global pool"][-2]) == ("3", "2")


@pytest.fixture
def unchecked():
    backend.why_not.cache_clear()
    yield
    backend.why_not.cache_clear()


@pytest.mark.slow
def test_doctor_checks_the_kernels(unchecked, capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert out.count(": ok\n") >= 2
    assert "backend: " in out


def test_doctor_fails_with_the_reason(unchecked, capsys, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("prefill is off by 3")

    monkeypatch.setattr(selfcheck, "check_kernels", fail)
    assert main(["doctor"]) == 1
    assert "FAILED: RuntimeError: prefill is off by 3" in capsys.readouterr().out
