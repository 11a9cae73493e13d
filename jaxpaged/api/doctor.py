"""Reports on this machine, and on the kernels that run on it."""

import os
import platform

import jax

from jaxpaged.cache.backend import why_not
from jaxpaged.cache.layer_specs import LayerSpec
from jaxpaged.cache.pools import resolve_format
from jaxpaged.cache.spec import KVSpec
from jaxpaged.device import cgroups, machine
from jaxpaged.device.dtypes import resolve_dtype
from jaxpaged.device.memory import container_limit, format_bytes, host_memory
from pallas_kernels.guards import MIN_JAX
from pallas_kernels.native import library
from pallas_kernels.operands import Backend
from pallas_kernels.target import why_unfit

_SMALL = LayerSpec(q_heads=9, kv_heads=3, head_dim=64)
_GEMMA = LayerSpec(16, 8, 256, window=1024), LayerSpec(16, 1, 512)


def doctor() -> bool:
    """Prints which backend runs here and why, and checks each kernel against the reference.

    Returns:
        Whether every kernel passed.
    """
    here, devices = machine.current(), jax.devices()
    print(f"Python {platform.python_version()}, JAX {jax.__version__}")
    print(f"devices: {len(devices)} x {devices[0].device_kind}, by default in {here.dtype}")
    _print_limits(here)

    checks: list[tuple[Backend, LayerSpec]] = [("xla", _SMALL)]
    no_native = library.why_missing()
    if not no_native:
        checks += [("native", layer) for layer in (_SMALL, *_GEMMA)]
    if here.backend == "pallas":
        checks += [("pallas", layer) for layer in (_SMALL, *_GEMMA)]
    elif here.platform == "cpu" and jax.__version_info__ >= MIN_JAX:
        checks.append(("interpret", _SMALL))
    elif here.platform == "cpu":
        print("the Pallas kernels are not checked: they need JAX 0.11.2 or later, and Python 3.12")
    failed = set()
    for backend, layer in checks:
        print(
            f"{backend}: prep, decode and prefill at head dim {layer.head_dim}: ",
            end="",
            flush=True,
        )
        pool_format = resolve_format(resolve_dtype(None, backend))
        reason = why_not(backend, KVSpec((layer,), 1, 1), 16, pool_format)
        print("FAILED: " + " ".join(reason.split()) if reason else "ok")
        failed |= {backend} if reason else set()

    if here.platform == "cpu":
        print(_why_the_cpu())
        if no_native:
            print(f"backend: xla, because the native one {no_native}")
        else:
            print(f"backend: native, with the {library.instruction_set()} instructions")
    elif here.backend == "xla":
        print(f"backend: xla, because the Pallas one {why_unfit()}")
    elif "pallas" in failed:
        print("backend: xla for the shapes that failed above, and pallas for the others")
    else:
        print("backend: pallas, because its kernels agree with the reference on this GPU")
    return not failed


def _print_limits(here: machine.Machine) -> None:
    if here.memory_share is not None:
        variable = machine.memory_share_variable()
        print(f"memory: JAX may use {here.memory_share:.0%}, which {variable} sets")
        if variable != machine.MEMORY_SHARE_VARIABLE:
            print(f"That name is deprecated: set {machine.MEMORY_SHARE_VARIABLE} in its place.")
    limit = container_limit()
    print(f"host memory: {format_bytes(host_memory())} free{f'; this {limit}' if limit else ''}")
    if (quota := cgroups.cores()) is not None:
        threads = next(filter(None, map(os.environ.get, cgroups.THREAD_VARIABLES)), "one a core")
        print(f"cores: this container or job is limited to {quota:g}; threads: {threads}")


def _why_the_cpu() -> str:
    if platform.system() == "Darwin":
        return "On a Mac, jaxpaged runs on the CPU."
    if jax.config.values["jax_platforms"] == "cpu":
        return "JAX_PLATFORMS keeps JAX on the CPU."
    return (
        "JAX sees no accelerator. An NVIDIA GPU needs the 'cuda' extra (before sm_75, "
        "jax[cuda12]), an AMD GPU needs JAX's ROCm plugin, and a TPU needs jax[tpu]."
    )
