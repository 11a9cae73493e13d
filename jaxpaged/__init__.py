"""Paged attention for JAX research: page tables and KV pools as pure pytrees."""

import lazy_loader

from jaxpaged.device import forks as _forks  # noqa: F401  It must hear of any fork.
from jaxpaged.device.cgroups import limit_threads

# JAX takes seconds to import, and the command must be ready for Ctrl-C before then.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

limit_threads()  # XLA reads the number once, as it starts.
