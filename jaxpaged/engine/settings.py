"""The settings that an engine runs with, for ``llm.settings``."""

import os
from typing import Any

from jaxpaged.cache.groups import GLOBAL
from jaxpaged.device.sharding import devices
from jaxpaged.engine.config import recorded_settings
from jaxpaged.engine.sizing import Sizes
from jaxpaged.models.serving.flat_model import FlatModel


def settings_in_use(
    sizes: Sizes, model: FlatModel, backend: str, acts_after_prompt: bool
) -> dict[str, Any]:
    """Returns the config's recorded settings as JSON values, with the defaults filled in."""
    memory, config = sizes.memory, sizes.config
    retention: dict[str, Any] = dict(memory.policies)
    if memory.method:
        retention[GLOBAL] = memory.method
    return recorded_settings(config) | {
        "adapter": config.adapter and os.fspath(config.adapter),
        "overrides": dict(config.overrides or {}),
        "dtype": model.dtype.name,
        "weights": model.form.value,
        "backend": backend,
        "kv_dtype": memory.pool_format.name,
        "num_pages": dict(sizes.num_pages),
        "max_len": sizes.longest,
        "max_seqs": sizes.max_seqs,
        "chunk_size": sizes.chunk_size,
        "retention": {group: repr(method) for group, method in retention.items()},
        "sparse": memory.sparse and repr(memory.sparse),
        "devices": devices(memory.spec.mesh),
        "pools_limit_max_len": sizes.longest < (config.max_len or memory.spec.max_positions),
        "acts_after_prompt": acts_after_prompt,
    }
