"""Hopper's prefill with its three warpgroups, which ``backend="interpret"`` leaves out."""

import os
import subprocess
import sys

import pytest

from pallas_kernels import attention, reference
from pallas_kernels.selfcheck import compare_attention, make_case
from pallas_kernels.target import Target, assume
from tests.kernels.builds import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("dim", [256, 512], ids=["queries divided", "V divided"])
def test_warpgroups_share_blocks_without_a_race(dim):
    # Each waiting warpgroup holds one of XLA's threads, whose number is fixed at start-up.
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "PJRT_NPROC": "16"}
    command = [sys.executable, "-m", "tests.kernels.test_warpgroups", str(dim)]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


if __name__ == "__main__":
    case = make_case([(260, 45), (0, 0), (3, 2)], 3, 1, int(sys.argv[1]), 150, padding=1)
    with assume(Target(90, cores=1)):
        *got, refused = attention(
            *case, scale=0.05, window=150, mode="invariant", backend="interpret"
        )
    assert not refused.any()
    compare_attention("prefill", got, reference.attention(*case, scale=0.05, window=150))
