"""The memory that a model's weights take in each form, known before any is read."""

from collections.abc import Mapping

from jax.typing import DTypeLike

from jaxpaged.device.memory import format_bytes, free_memory, memory_advice
from jaxpaged.device.sharding import devices
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import parameter_shapes
from jaxpaged.models.weights.forms import Encoding, WeightForm, array_shape, size_in_bytes
from jaxpaged.models.weights.layout import split_axis


def device_bytes(
    config: ModelConfig, stored: Mapping[str, Encoding], dtype: DTypeLike, form: WeightForm
) -> int:
    """Returns the bytes on each device, for parameters that are stored as ``stored``."""
    mesh, total = config.kv_spec.mesh, 0
    for name, shape in parameter_shapes(config).items():
        encoding = form.encoding(name, shape, stored[name], dtype)
        is_split = split_axis(name, array_shape(shape, encoding), mesh) is not None
        total += size_in_bytes(shape, encoding) // (devices(mesh) if is_split else 1)
    return total


def check_fits(
    name: str,
    config: ModelConfig,
    stored: Mapping[str, Encoding],
    dtype: DTypeLike,
    form: WeightForm,
) -> None:
    free = free_memory(config.kv_spec.mesh)
    if (needed := device_bytes(config, stored, dtype, form)) > free:
        raise ValueError(
            f"{name} takes {format_bytes(needed)} with weights={form.value!r}, but only "
            f"{format_bytes(free)} is free: {way_to_fit(config, stored, dtype, free)}"
        )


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
