"""The native kernels under the sanitizers, and built for another machine."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from pallas_kernels.native import build, library
from tests.kernels.backends import ON_GPU, long
from tests.kernels.builds import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="these kernels are for a CPU")]
SANITIZE = ["-O0", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
RUN_TESTS = """
import pathlib, sys, pytest
from pallas_kernels.native import build, library
build.FOLDER = pathlib.Path(sys.argv[1])
library.instruction_sets = lambda: [x.stem for x in build.FOLDER.glob("*.so")]
sys.exit(pytest.main(sys.argv[2:]))
"""
MATMULS = [f"tests/kernels/test_{x}.py" for x in ("native", "blocks", "integer_matmuls")]
OTHER_KERNELS = [f"tests/kernels/test_{x}.py" for x in ("attention", "prep", "cascade", "vacant")]
OTHER_KERNELS += [
    "tests/kernels/test_scaled.py",
    "tests/kernels/test_packed.py",
    "tests/kernels/test_bias.py",
    "tests/kernels/test_recurrent.py",
    "tests/methods/test_quest.py",
]
SETS = list(build.instruction_sets())
IN_CI = ("avx2",)


def runtime(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def flags_for(name):
    """AVX-512 that this CPU lacks is emulated: the same source, on intrinsics that are loops."""
    flags = build.instruction_sets()[name]
    if name in library.instruction_sets():
        return flags
    macros = [f"-D__{flag.removeprefix('-m').upper()}__" for flag in flags if "avx" in flag]
    return [*macros, f"-I{Path(__file__).with_name('emulated')}", "-Wno-psabi"]


@pytest.mark.parametrize("name", [x if x in IN_CI else long(x) for x in SETS])
def test_the_sanitizers_find_nothing(name, tmp_path):
    """Checks every set's matmuls, and all the kernels of the widest set that CI runs natively."""
    own = f"sanitized-{name}"
    flags = [*flags_for(name), *SANITIZE]
    build.compile_library(tmp_path / f"{own}.so", jax.ffi.include_dir(), flags, "g++")
    env = os.environ | {
        # With C++'s runtime beside it, or the first exception finds nothing to throw it.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0",
    }
    if name == [x for x in library.instruction_sets() if x in (SETS[0], *IN_CI)][-1]:
        files, chosen = MATMULS + OTHER_KERNELS, "native or sanitized"
    else:
        files, chosen = MATMULS, "sanitized and (matmul or bfloat16_act or own_library)"
    command = [sys.executable, "-c", RUN_TESTS, tmp_path, *files, "-k", chosen, "-xsv"]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[:6000]
    assert f"test_each_instruction_set_runs_its_own_library[{own}] PASSED" in result.stdout
    assert f"test_the_largest_weights_and_activations_overflow_nothing[{own}" in result.stdout


def test_clang_compiles_them_for_arm64(tmp_path):
    compiler = f"{sys.executable} -m ziglang c++ -target aarch64-linux-gnu"
    [flags] = build.instruction_sets("arm64").values()
    output = tmp_path / "arm64.o"
    build.compile_library(output, jax.ffi.include_dir(), [*flags, "-c", "-g0"], compiler)
    elf = output.read_bytes()
    assert (elf[:4], elf[18]) == (b"\x7fELF", 183)  # The machine is AArch64.
    kernels = (
        "prep",
        "attention",
        "best_pages",
        "matmul",
        "grouped_matmul",
        "convolve",
        "delta_rule",
    )
    assert all(f"paged_{name}".encode() in elf for name in kernels)
