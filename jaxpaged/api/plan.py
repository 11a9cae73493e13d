"""Works out how much memory a model's weights and pools need, and reads no weights."""

import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxpaged import validate
from jaxpaged.cache.groups import RECURRENT
from jaxpaged.cache.spec import KVSpec
from jaxpaged.device import machine, sharding
from jaxpaged.device.dtypes import resolve_dtype
from jaxpaged.device.machine import Machine
from jaxpaged.device.memory import (
    container_limit,
    format_bytes,
    free_memory,
    memory_advice,
)
from jaxpaged.drafters.model import draft_config
from jaxpaged.engine import Draft, EngineConfig, Sizes, checkpoint_options, weight_form_of
from jaxpaged.io.checkpoint import open_checkpoint
from jaxpaged.models.decoder import parameter_shapes
from jaxpaged.models.footprint import device_bytes, way_to_fit
from jaxpaged.models.weights.forms import WeightForm


def plan(
    model: str | os.PathLike[str],
    *,
    devices: int = 1,
    gpu_memory: int | str | None = None,
    memory_share: float | None = None,
    **settings: Any,
) -> str:
    """Returns a table of the memory that ``LLM(model, **settings)`` needs and would take.

    Args:
        model: A name on the hub, a folder or a ``.gguf`` file. Its weights are not read.
        devices: The number of devices to split the model over.
        gpu_memory: Plans for GPUs of this size, such as ``"80GiB"``, and not for this machine.
        memory_share: The share of ``gpu_memory`` that JAX may use.
        **settings: The keywords of ``LLM``. The table is for ``max_seqs`` sequences, by default
            one, of ``max_len`` tokens.
    """
    if settings.get("mesh") is not None:
        raise ValueError("plan takes no mesh: give the number of devices")
    with machine.assume(_described_machine(gpu_memory, memory_share)):
        lines = _lines(model, validate.integer("devices", devices), EngineConfig(**settings))
        return "\n".join(lines)


def _described_machine(gpu_memory: int | str | None, share: float | None) -> Machine:
    if gpu_memory is None:
        if share is not None:
            raise ValueError("memory_share is a share of gpu_memory: give that too")
        return dataclasses.replace(machine.current(), free_bytes=free_memory(None))
    memory = validate.byte_size("gpu_memory", gpu_memory)
    if share is None:
        return machine.card(memory)
    return machine.card(memory, validate.number("memory_share", share, most=1))


def _lines(model: str | os.PathLike[str], devices: int, config: EngineConfig) -> Iterator[str]:
    form = weight_form_of(config)
    reading = checkpoint_options(config)
    checkpoint = open_checkpoint(model, download_gguf=False, **reading)
    mesh: Any = jax.sharding.AbstractMesh((devices,), (sharding.AXIS,))
    model_config, stored = checkpoint.config.on_mesh(mesh), checkpoint.encodings()
    wanted, seqs = Sizes.requested(model_config.kv_spec, config), config.max_seqs or 1
    dtype = resolve_dtype(config.dtype, config.backend)
    parameters = sum(map(math.prod, parameter_shapes(model_config).values()))
    weights = device_bytes(model_config, stored, dtype, form)
    float_bytes = parameters * dtype.itemsize  # The pools go by these, whatever the form.

    yield f"{model}: {seqs:,} x {wanted.max_len:,} tokens, in chunks of {wanted.chunk_size:,}"
    yield f"{f'each of {devices}' if devices > 1 else '':14}{'paged':>12}{'dense':>12}"
    held = {WeightForm.FLOAT: f"in {dtype}", WeightForm.STORED: f"as stored, for {dtype}"}
    about = f"{parameters:,} parameters {held.get(form, f'in {form.value}')}"
    yield _row("weights", [weights, weights], about)
    yield from _needed(wanted, seqs, weights)

    draft = _draft_of(config)
    if draft:
        yield _row("draft weights", [draft.weight_bytes] * 2, "beside that total")
        weights += draft.weight_bytes

    here, usable = machine.current(), free_memory(mesh)
    limit = f" (this {x})" if here.platform == "cpu" and (x := container_limit()) else ""
    yield f"\nLLM, on a {here.platform.upper()} with {format_bytes(usable)} for JAX{limit}:"
    with machine.assume(dataclasses.replace(here, free_bytes=usable - weights)):
        if weights >= usable:
            advice = way_to_fit(model_config, stored, dtype, usable)
            yield f"the weights do not fit without more devices: {advice}"
            return
        try:
            sizes = wanted.with_pools(float_bytes)
            draft_pools = _draft_pool_bytes(draft, sizes) if draft else 0
        except ValueError as refusal:  # The table above still stands.
            yield f"refused: {refusal}"
        else:
            if draft:
                yield _row("draft pools", [draft_pools])
            yield from _taken(sizes, float_bytes, usable - weights - draft_pools, wanted.max_len)


class _DraftSizes(NamedTuple):
    spec: KVSpec
    weight_bytes: int
    float_bytes: int


def _draft_of(config: EngineConfig) -> _DraftSizes | None:
    if not isinstance(config.speculate, Draft):
        return None
    if not isinstance(name := config.speculate.model, str | os.PathLike):
        raise TypeError("plan takes a draft by its name or its path, as it takes the model")
    draft = open_checkpoint(name, download_gguf=False)
    dtype = resolve_dtype(config.dtype, config.backend)
    weights = device_bytes(draft.config, draft.encodings(), dtype, WeightForm.STORED)
    parameters = sum(map(math.prod, parameter_shapes(draft.config).values()))
    return _DraftSizes(draft.config.kv_spec, weights, parameters * dtype.itemsize)


def _draft_pool_bytes(draft: _DraftSizes, served: Sizes) -> int:
    """Returns what a draft's pools take, which are made after those of the model."""
    left = free_memory(None) - served.memory.pool_bytes(served.num_pages)
    with machine.assume(dataclasses.replace(machine.current(), free_bytes=left)):
        config = draft_config(draft.spec, draft.float_bytes, served)
    sizes = Sizes.requested(draft.spec, config).with_pools(draft.float_bytes)
    return sizes.memory.pool_bytes(sizes.num_pages)


def _needed(wanted: Sizes, seqs: int, weights: int) -> Iterator[str]:
    """Yields the rows for that many of the longest sequences, beside a dense cache."""
    memory, length = wanted.memory, wanted.max_len
    pools = memory.pools(seqs, length, wanted.chunk_size)
    dense = {g: seqs * length * memory.page_bytes[g] // memory.page_size for g in memory.policies}
    for group, pages in pools.items():
        layers = len(memory.spec.owners(group))
        about = f"{pages:,} pages in {memory.pool_format.name}, for {layers} layers"
        if group == RECURRENT:
            dense[group] = pages * memory.page_bytes[group]
            about = f"one state a sequence, in float32, for {len(memory.spec.states)} layers"
        elif memory.spec.is_latent:
            about += " of latent attention"
        if pages > (most := memory.addressable_pages(group)):
            about += f"; over the limit of {most:,} pages, so use more devices or fewer sequences"
        yield _row(f"{group} pool", [pages * memory.page_bytes[group], dense[group]], about)
    yield _row("total", [weights + memory.pool_bytes(pools), weights + sum(dense.values())])


def _taken(sizes: Sizes, weight_bytes: int, free: int, length: int) -> Iterator[str]:
    """Yields the rows for what ``LLM`` takes of the memory that its weights leave free."""
    memory, working = sizes.memory, sizes.working_bytes(weight_bytes)
    for group, pages in sizes.num_pages.items():
        name, unit = ("states", "states") if group == RECURRENT else (f"{group} pages", "pages")
        yield _row(name, [pages * memory.page_bytes[group]], f"{pages:,} {unit}")
    yield _row("working room", [working], "for the tables and the largest step, estimated")
    if (left := free - memory.pool_bytes(sizes.num_pages) - working) >= 0:
        yield _row("left free", [left])
    else:
        yield _row("short by", [-left], f"lower kv_memory, chunk_size or max_seqs{memory_advice()}")
    yield f"{'longest':14}{sizes.longest:>12,}   tokens in one sequence"
    yield f"{'max_seqs':14}{sizes.max_seqs:>12,}   sequences in one step"
    if sizes.longest < length:
        yield f"For {length:,} tokens, {sizes.remedy(length)}."


def _row(name: str, sizes: list[int], about: str = "") -> str:
    columns = "".join(f"{format_bytes(size):>12}" for size in sizes)
    return f"{name:14}{columns}   {about}".rstrip()
