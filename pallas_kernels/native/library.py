"""Finds the compiled kernels that suit this CPU, and registers them with XLA."""

import ctypes
import functools

import jax

from pallas_kernels.native import build

FLOATS = "float32", "bfloat16", "float16"  # What the matmuls read. Attention also reads fp8.
_KERNELS = "prep", "attention", "best_pages", "matmul", "grouped_matmul", "convolve", "delta_rule"

# `with assume("avx2")` overrides the choice. It is part of jit's cache key.
assume = jax.make_user_context(None)


def why_missing() -> str | None:
    """Returns the cause and the remedy, if the kernels cannot run here."""
    if jax.default_backend() != "cpu":
        return f"runs on a CPU, and JAX is using a {jax.default_backend().upper()}"
    remedy = "install GCC or Clang, and then install jaxpaged again"
    if (failure := build.FOLDER / build.FAILURE).exists():
        return f"was not built, because {failure.read_text(encoding='utf-8')}: {remedy}"
    try:
        _register(instruction_set())
    except (AttributeError, OSError) as error:  # A library from older sources lacks a symbol.
        return f"could not load its library ({error}): {remedy}"
    return None


@functools.cache
def instruction_sets() -> list[str]:
    """Returns the instruction sets that this CPU runs, slowest first."""
    return list(build.instruction_sets())[: _open("baseline").paged_instruction_sets()]


def instruction_set() -> str:
    return assume.value or instruction_sets()[-1]


def multiplies_bfloat16() -> bool:
    """Returns whether the matmuls take bfloat16 activations beside bfloat16 matrices."""
    return bool(_open(instruction_set()).paged_multiplies_bfloat16())


def target(kernel: str) -> str:
    """Returns the name by which XLA knows a kernel."""
    return _register(instruction_set())[kernel]


@functools.cache
def _register(name: str) -> dict[str, str]:
    library = _open(name)
    targets = {kernel: f"paged_{kernel}_{name}" for kernel in _KERNELS}
    for kernel, target in targets.items():
        handler = jax.ffi.pycapsule(getattr(library, f"paged_{kernel}"))
        jax.ffi.register_ffi_target(target, handler, platform="cpu")
    return targets


def _open(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(build.FOLDER / f"{name}.so"))
