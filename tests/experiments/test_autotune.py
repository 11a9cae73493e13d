"""The autotuner's choices, on a copy of the table."""

import itertools
import json
import shutil
from pathlib import Path

import jax
import pytest

from experiments.benchmarks.gpu import contenders
from experiments.benchmarks.gpu.sizes import SMALL
from experiments.tools import autotune
from pallas_kernels import attention
from pallas_kernels.mosaic import tuning
from pallas_kernels.mosaic.tuning import Blocks
from pallas_kernels.target import Target, assume

H100, A100, L4 = Target(90, 132), Target(80, 108), Target(89, 58)
SLOW, FAST, TOO_LARGE, WRONG = (Blocks(keys, 4) for keys in (16, 32, 64, 128))


@pytest.fixture
def table(tmp_path):
    return Path(shutil.copy(tuning.PATH, tmp_path))


def choices():
    cases = itertools.product(autotune.KERNELS, (H100, A100, L4), autotune.HEADS, (False, True))
    return {case: tuning.blocks(*case) for case in cases}


def test_the_fastest_sound_candidate_changes_only_its_own_row(table, monkeypatch, capsys):
    def kernel(*args, backend, **options):
        blocks = assume.value and tuning.blocks("decode", assume.value, 32, narrow=False)
        if blocks == TOO_LARGE:
            raise ValueError("out of shared memory")
        return attention(*args, **options, window=8 if blocks == WRONG else None, backend="xla")

    def compare(rounds, **timers):
        return {name: [timer() + 60 * (name == str(SLOW))] for name, timer in timers.items()}

    monkeypatch.setattr(contenders, "attention", kernel)
    monkeypatch.setattr(autotune, "compare", compare)
    monkeypatch.setattr(autotune, "CANDIDATES", [SLOW, TOO_LARGE, WRONG, FAST])
    before, sizes = choices(), SMALL._replace(backend="xla")
    autotune.tune("decode", SMALL.heads[0], H100, table, sizes)
    printed = capsys.readouterr().out
    assert f"skipped {TOO_LARGE}: ValueError: out of shared memory" in printed
    assert f"skipped {WRONG}: KernelMismatchError" in printed
    monkeypatch.setattr(tuning, "TABLE", json.loads(table.read_text()))
    assert choices() == before | {("decode", H100, 32, False): FAST}
    assert tuning.TABLE[0]["timed_on"] == jax.devices()[0].device_kind

    monkeypatch.setattr(autotune, "CANDIDATES", [TOO_LARGE])
    with pytest.raises(SystemExit, match="no candidate works"):
        autotune.tune("decode", SMALL.heads[0], H100, table, sizes)
    assert json.loads(table.read_text()) == tuning.TABLE


def test_tuning_again_replaces_the_row(table):
    key = {"card": "sm_90", "kernel": "prefill", "pool_bits": [16], "dim": 256}
    for blocks in (SLOW, FAST):
        autotune.record(table, key, blocks, "H100")
    rows = json.loads(table.read_text())
    assert len(rows) == len(tuning.TABLE)
    assert rows[0] == key | {"keys": 32, "stages": 4, "timed_on": "H100"}
