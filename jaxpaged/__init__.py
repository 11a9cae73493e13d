"""Paged attention for JAX research: page tables and KV pools as pure pytrees."""

import sys

import lazy_loader

from jaxpaged import forks as _forks  # noqa: F401  It must hear of a fork from now on.
from jaxpaged.cgroups import limit_threads
from jaxpaged.moved import MovedModules

# JAX takes seconds to import, and the command must be ready for Ctrl-C before then.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

sys.meta_path.append(MovedModules())
limit_threads()  # XLA reads the number once, as it starts.
