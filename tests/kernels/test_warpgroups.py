"""Prefill with several warpgroups, which ``backend="interpret"`` leaves out."""

import os
import subprocess
import sys

import pytest

from pallas_kernels import Code, attention
from pallas_kernels.checks import reference
from pallas_kernels.checks.selfcheck import (
    compare_attention,
    make_bias,
    make_case,
    make_packed_case,
)
from pallas_kernels.target import Target, assume
from tests.kernels.backends import long
from tests.kernels.builds import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        long("90 256 bfloat16"),
        long("90 512 bfloat16 32 2"),
        long("90 512 bfloat16 64 1"),
        long("90 512 float8_e4m3fn"),
        long("90 512 int4/int8"),
        long("80 256 int8/int4 packed"),
        long("80 256 bfloat16"),
        "80 512 bfloat16",
        long("90 256 bfloat16 packed"),
        long("90 512 bfloat16 32 2 packed"),
        "90 512 bfloat16 packed biased",
        long("90 512 bfloat16 32 2 packed biased"),
        long("90 128 bfloat16"),
        long("90 512 bfloat16 64 1 biased"),
        long("90 256 bfloat16 biased"),
        long("90 512 int4/int8 biased"),
        long("80 256 bfloat16 packed biased"),
        long("80 512 bfloat16 biased"),
        long("90 512 bfloat16 64 1 packed"),
        long("90 512 float8_e4m3fn packed"),
        long("80 256 bfloat16 packed"),
        long("80 512 bfloat16 packed"),
    ],
)
def test_warpgroups_share_blocks_without_a_race(case):
    # Each waiting warpgroup holds one of XLA's threads, whose number is fixed at start-up.
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "PJRT_NPROC": "16"}
    command = [sys.executable, "-m", "tests.kernels.test_warpgroups", *case.split()]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


if __name__ == "__main__":
    sm, dim, kv_dtype = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    if "/" in kv_dtype:
        kv_dtype = tuple(map(Code, kv_dtype.split("/")))
    if "packed" in sys.argv:
        # The first row's run ends with an even block of 32 keys, and its positions begin with one,
        # so workers that took turns by a block's number would race.
        rows = [(8, 9, 2, [(3, 93)]), (3, 60, 45, [(21, 110)]), (0, 3, 2, [(0, 0)])]
        case, edits = make_packed_case(rows, 3, dim, kv_dtype=kv_dtype)
    else:
        rows, edits = [(260, 45), (0, 0), (3, 2)], {}
        case = make_case(rows, 3, 1, dim, 150, kv_dtype=kv_dtype, padding=1)
    if "biased" in sys.argv:
        edits["bias"] = make_bias(case)
    blocks = tuple(int(word) for word in sys.argv[4:] if word.isdigit())
    options = {"scale": 0.05, "window": 150, **edits}
    with assume(Target(sm, cores=1, blocks=blocks or None)):
        *got, refused = attention(*case, **options, mode="invariant", backend="interpret")
    assert not refused.any()
    want = reference.attention(*case, **options)
    compare_attention("prefill", got, want, mixed=isinstance(kv_dtype, tuple))
