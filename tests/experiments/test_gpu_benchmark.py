"""The GPU benchmark works at its small sizes, which a CPU can run."""

import json

import jax
import pytest

from experiments.benchmarks.gpu import contenders, model
from experiments.benchmarks.gpu.__main__ import PARTS, main, set_aside
from experiments.benchmarks.gpu.profile import IDLE, OTHER, Span, shares
from experiments.benchmarks.gpu.sizes import GEMMA
from jaxpaged.models.families import parse_config
from pallas_kernels import attention
from pallas_kernels.checks.selfcheck import KernelMismatchError


@pytest.mark.long
def test_every_part_reports_every_contender(tmp_path):
    main(["--small", "--out", str(tmp_path)])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    reports = {part: json.loads((tmp_path / f"{part}.json").read_text()) for part in PARTS}
    for report in reports.values():
        assert report["device"] == jax.devices()[0].device_kind
        assert report["versions"]["jax"] == jax.__version__
        assert all(min(x) > 0 for job in report["results"] for x in job["scores"].values())
    assert [job["unit"] for job in reports["card"]["results"]] == ["GB/s", "TFLOP/s"]
    for part, target in {"decode": 0.85, "prefill": 0.5, "cascade": 8}.items():
        [job] = reports[part]["results"]
        assert (job["target"], job["met"]) == (target, False)  # It is interpreted.
        assert {"ours", "our XLA", "dense, XLA"} <= set(job["scores"])
        assert {"dense, cuDNN", "JAX's paged"} <= {*job["scores"], *job["skipped"]}
        seconds = job["seconds"]
        assert job["scores"]["ours"][1] == seconds["yardstick"][1] / seconds["ours"][1]
    assert "one query" in reports["prefill"]["results"][0]["skipped"]["JAX's paged"]
    assert [list(job["scores"]) for job in reports["weights"]["results"]] == [
        ["ours", "our XLA"]
    ] * 5
    for part, name in {"model": "ours", "model-xla": "our XLA", "model-int4": "ours"}.items():
        assert [list(job["scores"]) for job in reports[part]["results"]] == [[name]]


@pytest.mark.slow
@pytest.mark.parametrize("wrong", ["interpret", "xla"])
def test_a_wrong_kernel_stops_the_run(tmp_path, monkeypatch, wrong):
    def broken(*args, backend, **options):
        return attention(*args, **options, window=48 if backend == wrong else None, backend="xla")

    monkeypatch.setattr(contenders, "attention", broken)
    (tmp_path / "decode.json").write_text("{}")
    with pytest.raises(KernelMismatchError, match="XLA backend" if wrong == "xla" else "ours"):
        main(["decode", "--small", "--out", str(tmp_path)])
    assert [path.name for path in tmp_path.iterdir()] == ["earlier"]


def test_no_earlier_report_is_erased(tmp_path):
    for text in ("first", "second"):
        (tmp_path / "card.json").write_text(text)
        set_aside(tmp_path / "card.json")
    kept = {x.name: x.read_text() for x in tmp_path.rglob("*.json")}
    assert kept == {"card.1.json": "first", "card.2.json": "second"}


@pytest.mark.slow
def test_a_step_reads_the_weights_and_only_the_window_of_sliding_layers():
    kv = 16 * 2 * 2 * (40 * 1024 * 8 * 256 + 8 * 2048 * 512)
    weights = model.least_bytes(parse_config(GEMMA), 16, 2048) - kv
    assert weights == pytest.approx(2 * 11.91e9, rel=1e-3)


def test_a_profile_counts_overlapping_kernels_once():
    spans = [(11, 19, "paged_merge_kernel"), (10, 15, "fusion.1"), (12, 13, "fusion.2")]
    found = shares(Span(*x) for x in [*spans, (21, 24, "paged_merge_kernel")])
    assert list(found.items()) == [("paged_merge", 7), (OTHER, 5), (IDLE, 2)]
