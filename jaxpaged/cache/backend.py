"""Chooses between the Pallas kernels, the native ones and XLA."""

import functools
from typing import cast, get_args

from jaxpaged.cache.protocols import PoolFormat
from jaxpaged.cache.spec import KVSpec
from jaxpaged.device import machine
from jaxpaged.device.sharding import devices
from jaxpaged.warning import warn
from pallas_kernels.guards import check_supported
from pallas_kernels.native import library
from pallas_kernels.operands import Backend
from pallas_kernels.target import why_unfit


def check_name(backend: str) -> None:
    if backend not in (names := ("auto", *get_args(Backend))):
        raise ValueError(f"unknown backend {backend!r}: use one of {', '.join(names)}")


def choose_backend(backend: str, spec: KVSpec, page_size: int, pool_format: PoolFormat) -> Backend:
    """Returns the named backend, or raises if it cannot run.

    ``"auto"`` takes the machine's own, and warns with the reason if it has to use XLA instead. It
    takes the Pallas kernels only once they have agreed with the reference on this card.
    """
    check_name(backend)
    here = machine.current()
    if (wanted := here.backend if backend == "auto" else backend) not in pool_format.backends:
        cause = f"the {wanted} backend cannot read pools of {pool_format.name}"
        if backend != "auto":
            raise ValueError(f"{cause}: use one of {', '.join(pool_format.backends)}")
        warn(f"using the slower XLA backend: {cause}")
        return "xla"
    if backend != "auto":
        _check_supported(backend, spec, page_size, pool_format)
        return cast(Backend, backend)
    if (preferred := here.backend) == "xla" and here.platform == "gpu" and (reason := why_unfit()):
        _warn_once(f"this GPU is using the slower XLA backend: the Pallas one {reason}")
    if preferred == "native" and (reason := library.why_missing()):
        _warn_once(f"this CPU is using the slower XLA backend: the native one {reason}")
        return "xla"
    if preferred == "pallas" and (reason := why_not("pallas", spec, page_size, pool_format)):
        warn(f"this GPU is using the slower XLA backend: {reason}")
        return "xla"
    return preferred


_warn_once = functools.cache(warn)


def why_not(backend: Backend, spec: KVSpec, page_size: int, pool_format: PoolFormat) -> str | None:
    """Runs each kernel that ``spec`` needs against the reference, and returns what went wrong."""
    try:
        prove_kernels(backend, spec, page_size, pool_format)
    except Exception as error:  # Compilers and drivers raise all sorts.
        return f"{type(error).__name__}: {error}"
    return None


@functools.cache  # Which keeps no exception: a failure may pass, as a lack of memory does.
def prove_kernels(backend: Backend, spec: KVSpec, page_size: int, pool_format: PoolFormat) -> None:
    from pallas_kernels.checks.selfcheck import check_kernels

    _check_supported(backend, spec, page_size, pool_format)
    owners = {x: spec.bank(i).device_heads for i, x in enumerate(spec.layers) if x.has_pages}
    for layer, kv_heads in owners.items():
        check_kernels(
            backend,
            q_heads=layer.q_heads // devices(spec.mesh),
            kv_heads=kv_heads,
            head_dim=layer.head_dim,
            window=layer.window,
            page_size=page_size,
            dtype=pool_format.pallas_dtype,
            kv_dtype=pool_format.kv_type,
        )


def _check_supported(backend: str, spec: KVSpec, page_size: int, pool_format: PoolFormat) -> None:
    dtype, kv_dtype = pool_format.pallas_dtype, pool_format.kv_type
    for dim in {layer.head_dim for layer in spec.layers if layer.has_pages}:
        check_supported(backend, head_dim=dim, page_size=page_size, dtype=dtype, kv_dtype=kv_dtype)
