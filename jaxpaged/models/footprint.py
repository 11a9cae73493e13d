"""The memory that a model's weights take in each form, known before any is read."""

import math
from collections.abc import Mapping

from jax.typing import DTypeLike

from jaxpaged.device.memory import format_bytes, memory_advice
from jaxpaged.device.sharding import devices
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import parameter_shapes
from jaxpaged.models.weights.forms import Encoding, WeightForm, array_layout
from jaxpaged.models.weights.sources import split_axis


def device_bytes(
    config: ModelConfig, stored: Mapping[str, Encoding], dtype: DTypeLike, form: WeightForm
) -> int:
    """Returns the bytes on each device, for parameters that are stored as ``stored``."""
    mesh, total = config.kv_spec.mesh, 0
    for name, shape in parameter_shapes(config).items():
        held, element = array_layout(shape, form.encoding(name, shape, stored[name], dtype))
        parts = 1 if split_axis(name, held, mesh) is None else devices(mesh)
        total += math.prod(held) * element.itemsize // parts
    return total


def way_to_fit(
    config: ModelConfig, stored: Mapping[str, Encoding], dtype: DTypeLike, free: int
) -> str:
    """Returns advice that names the most exact forms that fit in ``free`` bytes."""
    sizes = {form: device_bytes(config, stored, dtype, form) for form in WeightForm}
    about = {x: f"weights={x.value!r} takes {format_bytes(size)}" for x, size in sizes.items()}
    if fitting := [about[form] for form, size in sizes.items() if size <= free]:
        return ", and ".join(fitting[:2]) + memory_advice()
    least = about[min(sizes, key=sizes.__getitem__)]
    return f"even {least}, so use more devices or a smaller model{memory_advice()}"
