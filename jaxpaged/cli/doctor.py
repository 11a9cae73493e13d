"""Says which backend runs here and why, and checks each kernel against the reference."""

import argparse
import platform

import jax

from jaxpaged import machine
from jaxpaged.cache.backend import why_not
from jaxpaged.cache.spec import KVSpec, LayerSpec
from jaxpaged.dtypes import resolve_dtype
from pallas_kernels.guards import MIN_JAX
from pallas_kernels.native import library
from pallas_kernels.operands import Backend

_SMALL = LayerSpec(q_heads=9, kv_heads=3, head_dim=64)
_GEMMA = LayerSpec(16, 8, 256, window=1024), LayerSpec(16, 1, 512)


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no flags."""


def run(_: argparse.Namespace) -> int:
    devices, on_gpu = jax.devices(), machine.current().backend == "pallas"
    print(f"Python {platform.python_version()}, JAX {jax.__version__}")
    print(f"devices: {len(devices)} x {devices[0].device_kind}")
    if (share := machine.current().memory_share) is not None:
        print(f"memory: JAX may use {share:.0%}, which {machine.MEMORY_SHARE_VARIABLE} sets")

    checks: list[tuple[Backend, LayerSpec]] = [("xla", _SMALL)]
    no_native = library.why_missing()
    if not no_native:
        checks += [("native", layer) for layer in (_SMALL, *_GEMMA)]
    if on_gpu:
        checks += [("pallas", layer) for layer in (_SMALL, *_GEMMA)]
    elif jax.__version_info__ >= MIN_JAX:
        checks.append(("interpret", _SMALL))
    else:
        print("the Pallas kernels are not checked: they need JAX 0.11.2 or later, and Python 3.12")
    failed = set()
    for backend, layer in checks:
        print(
            f"{backend}: prep, decode and prefill at head dim {layer.head_dim}: ",
            end="",
            flush=True,
        )
        reason = why_not(backend, KVSpec((layer,), 1, 1), 16, resolve_dtype(None, backend))
        print("FAILED: " + " ".join(reason.split()) if reason else "ok")
        failed |= {backend} if reason else set()

    if not on_gpu:
        print("JAX sees no GPU. If there is one, install the 'cuda' extra.")
        if no_native:
            print(f"backend: xla, because the native one {no_native}")
        else:
            print(f"backend: native, with the {library.instruction_set()} instructions")
    elif "pallas" in failed:
        print("backend: xla for the shapes that failed above, and pallas for the others")
    else:
        print("backend: pallas, because its kernels agree with the reference on this GPU")
    return 1 if failed else 0
