"""An engine's settings as plain values, to record beside a score."""

from typing import Any

from jaxpaged.device.sharding import devices
from jaxpaged.engine.engine import Engine


def describe(engine: Engine) -> dict[str, Any]:
    sizes, needs, schedule = engine.sizes, engine.sizes.needs, engine.schedule
    asked = sizes.max_len if sizes.asked_max_len else needs.spec.max_positions
    return {
        "dtype": engine.model.dtype.name,
        "weights": engine.model.form.value,
        "kv_dtype": needs.dtype.name,
        "backend": engine.backend,
        "devices": devices(needs.spec.mesh),
        "page_size": needs.page_size,
        "num_pages": dict(sizes.num_pages),
        "max_len": sizes.longest,
        "pools_limit_max_len": sizes.longest < asked,
        "max_seqs": sizes.max_seqs,
        "chunk_size": sizes.chunk_size,
        "deterministic": bool(engine.deterministic),
        "retention": {
            group: repr(getattr(policy, "top_tokens", policy))
            for group, policy in needs.policies.items()
        },
        "sparse": schedule.quest and repr(schedule.quest),
        "acts_after_prompt": schedule.acts_after_prompt,
    }
