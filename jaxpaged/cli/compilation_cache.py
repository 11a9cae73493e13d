"""Keeps compiled programs for later runs, since compiling takes longer than most answers."""

import os
from pathlib import Path


def use_compilation_cache() -> None:
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxpaged"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
