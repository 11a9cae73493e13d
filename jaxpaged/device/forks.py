"""Refuses to compute in a forked process, which has JAX's state but none of its threads."""

import os
import sys

_is_forked = False


def check_not_forked() -> None:
    if _is_forked:
        raise RuntimeError(
            "this process was forked after JAX had started, so any computation would hang: start "
            "workers with multiprocessing.get_context('spawn'), and create the LLM in each"
        )


def _note_fork() -> None:
    global _is_forked
    # Any public way to ask would start the backend.
    bridge = sys.modules.get("jax._src.xla_bridge")
    _is_forked = bridge is not None and bool(bridge._backends)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
