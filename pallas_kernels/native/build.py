"""Compiles the kernels, once for each instruction set. The package's build runs this file alone."""

import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE = Path(__file__).with_name("src") / "library.cc"
FOLDER = Path(__file__).with_name("lib")
FAILURE = "failure.txt"  # Stands in the folder in place of the libraries, and says why.

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw")
_X86_64 = {
    "baseline": (),
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512-vnni": (*_AVX512, "-mavx512vnni"),
    "avx512-bf16": (*_AVX512, "-mavx512vnni", "-mavx512bf16"),
}
# Never -ffast-math, which loses NaN.
_FLAGS = "-std=c++17 -O3 -ffp-contract=fast -fno-math-errno -DNDEBUG -fPIC -fvisibility=hidden"


class BuildError(Exception):
    """There is no compiler, or it failed."""


def instruction_sets(machine: str = platform.machine()) -> dict[str, tuple[str, ...]]:
    """Returns each set's compiler flags, slowest first. On arm64 the baseline has NEON."""
    return _X86_64 if machine.lower() in ("x86_64", "amd64") else {"baseline": ()}


def compile_library(
    output: Path, headers: Path | str, flags: Sequence[str] = (), compiler: str | None = None
) -> None:
    """Builds one library, by default with ``$CXX`` or ``c++``. ``headers`` are XLA's."""
    compiler = compiler or os.environ.get("CXX") or "c++"
    command = [*shlex.split(compiler), *_FLAGS.split(), *flags, "-isystem", str(headers)]
    command += ["-shared", "-pthread", str(SOURCE), "-o", str(output)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(
            f"the C++ compiler {compiler!r} did not start ({error.strerror})"
        ) from None
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        detail = errors[0] if errors else f"exit status {result.returncode}"
        raise BuildError(f"the C++ compiler {compiler!r} failed ({detail})")


def build(folder: Path, headers: Path | str) -> None:
    """Fills ``folder`` with this machine's libraries or, if that fails, with the reason."""
    folder.mkdir(exist_ok=True)
    for old in folder.iterdir():
        old.unlink()  # Overwriting a library would crash the processes that have it open.
    sets = instruction_sets()
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda x: compile_library(folder / f"{x}.so", headers, sets[x]), sets))
    except BuildError as error:
        (folder / FAILURE).write_text(str(error), encoding="utf-8")
