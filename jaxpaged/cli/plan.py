"""Says how much memory a model's weights and pools need, and reads no weights."""

import argparse
import dataclasses
import math
from typing import Any

import jax

from jaxpaged import validate
from jaxpaged.cache.config import policies_by_group
from jaxpaged.cli import flags
from jaxpaged.device import machine, sharding
from jaxpaged.device.dtypes import resolve_dtype, resolve_kv_dtype
from jaxpaged.device.machine import Machine
from jaxpaged.device.memory import (
    container_limit,
    format_bytes,
    free_memory,
    memory_advice,
    parse_bytes,
)
from jaxpaged.engine.memory_model import MemoryModel
from jaxpaged.engine.sizing import DEFAULT_MAX_CONTEXTS, Sizes, choose_sizes, remedy
from jaxpaged.io.checkpoint import open_checkpoint
from jaxpaged.models.decoder import parameter_shapes
from jaxpaged.models.footprint import device_bytes, way_to_fit
from jaxpaged.models.weights.forms import WeightForm

_READING = ("revision", "adapter", "overrides")
_FLAGS = (
    *_READING,
    "weights",
    "dtype",
    "kv_dtype",
    "page_size",
    "kv_memory",
    "max_contexts",
    "chunk_size",
    "retention",
    "sparse",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument(
        "--max-len", type=int, help="tokens a sequence; by default the model's most"
    )
    parser.add_argument("--max-seqs", type=int, help="sequences of that length")
    parser.add_argument("--devices", type=int, default=1, help='the size of the "model" axis')
    parser.add_argument("--gpu-memory", help="plans for GPUs of this size, such as 80GiB")
    parser.add_argument(
        "--memory-share",
        type=float,
        help=f"their {machine.MEMORY_SHARE_VARIABLE}; by default {machine.DEFAULT_MEMORY_SHARE}",
    )
    flags.add(parser, "engine", _FLAGS)


def run(arguments: argparse.Namespace) -> None:
    with machine.assume(_described_machine(arguments)):
        _plan(arguments, flags.given(arguments, _FLAGS))


def _described_machine(arguments: argparse.Namespace) -> Machine:
    if arguments.gpu_memory is None:
        if arguments.memory_share is not None:
            raise ValueError("--memory-share is a share of --gpu-memory: give that too")
        return dataclasses.replace(machine.current(), free_bytes=free_memory(None))
    memory = parse_bytes(arguments.gpu_memory, "--gpu-memory")
    if arguments.memory_share is None:
        return machine.card(memory)
    return machine.card(memory, validate.number("--memory-share", arguments.memory_share, most=1))


def _plan(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    form = WeightForm.named(options.get("weights", "stored"))
    reading = flags.given(arguments, _READING)
    checkpoint = open_checkpoint(arguments.model, download_gguf=False, **reading)
    devices = validate.integer("--devices", arguments.devices)
    mesh: Any = jax.sharding.AbstractMesh((devices,), (sharding.AXIS,))
    config, stored = checkpoint.config.on_mesh(mesh), checkpoint.encodings()
    spec, dtype = config.kv_spec, resolve_dtype(options.get("dtype"))
    page_size = validate.integer("--page-size", options.get("page_size", 16))
    kv_dtype = resolve_kv_dtype(options.get("kv_dtype", dtype))
    policies = policies_by_group(spec, options.get("retention"), page_size)
    length = spec.max_positions if arguments.max_len is None else arguments.max_len
    length = validate.integer("--max-len", length, most=spec.max_positions)
    seqs = 1 if arguments.max_seqs is None else validate.integer("--max-seqs", arguments.max_seqs)
    here = machine.current()
    chunk = validate.integer("--chunk-size", options.get("chunk_size", here.chunk_size))
    kv_memory = parse_bytes(options["kv_memory"]) if "kv_memory" in options else None
    parameters = sum(map(math.prod, parameter_shapes(config).values()))
    own_bytes = device_bytes(config, stored, dtype, form)
    float_bytes = parameters * dtype.itemsize  # The pools go by these, whatever the form.

    print(f"{arguments.model}: {seqs:,} x {length:,} tokens, in chunks of {chunk:,}")
    print(f"{f'each of {devices}' if devices > 1 else '':14}{'paged':>12}{'dense':>12}")
    held = {WeightForm.FLOAT: f"in {dtype}", WeightForm.STORED: f"as stored, for {dtype}"}
    about = f"{parameters:,} parameters {held.get(form, f'in {form.value}')}"
    _print_row("weights", [own_bytes, own_bytes], about)
    _print_needs(MemoryModel(spec, page_size, kv_dtype, policies), seqs, length, chunk, own_bytes)

    usable = free_memory(mesh)
    limit = f" (this {x})" if here.platform == "cpu" and (x := container_limit()) else ""
    print(f"\nLLM, on a {here.platform.upper()} with {format_bytes(usable)} for JAX{limit}:")
    with machine.assume(dataclasses.replace(here, free_bytes=usable - own_bytes)):
        if own_bytes >= usable:
            advice = way_to_fit(config, stored, dtype, usable)
            print(f"the weights do not fit without more --devices: {advice}")
            return
        try:
            sizes = choose_sizes(
                spec,
                weight_bytes=float_bytes,
                kv_dtype=kv_dtype,
                page_size=page_size,
                kv_memory=kv_memory,
                num_pages=None,
                max_len=arguments.max_len,
                max_seqs=arguments.max_seqs,
                max_contexts=options.get("max_contexts", DEFAULT_MAX_CONTEXTS),
                chunk_size=chunk,
                retention=options.get("retention"),
                sparse=options.get("sparse"),
            )
        except ValueError as refusal:  # The table above still stands.
            print(f"refused: {refusal}")
        else:
            _print_sizes(sizes, float_bytes, usable - own_bytes, length)


def _print_needs(needs: MemoryModel, seqs: int, length: int, chunk: int, weights: int) -> None:
    """What that many sequences of that length take, beside a dense cache."""
    pools = needs.pools(seqs, length, chunk)
    dense = {group: seqs * length * needs.page_bytes(group) // needs.page_size for group in pools}
    for group, pages in pools.items():
        about = f"{pages:,} pages in {needs.dtype}, for {len(needs.spec.owners(group))} layers"
        if pages > (most := needs.most_pages(group)):
            about += f"; over the limit of {most:,} pages, so use more devices or fewer sequences"
        _print_row(f"{group} pool", [needs.bytes({group: pages}), dense[group]], about)
    _print_row("total", [weights + needs.bytes(pools), weights + sum(dense.values())])


def _print_sizes(sizes: Sizes, weight_bytes: int, free: int, length: int) -> None:
    """What ``LLM`` takes of the memory that its weights leave free."""
    needs, working = sizes.needs, sizes.working_bytes(weight_bytes)
    for group, pages in sizes.num_pages.items():
        _print_row(f"{group} pages", [needs.bytes({group: pages})], f"{pages:,} pages")
    _print_row("working room", [working], "for the tables and the largest step, estimated")
    if (left := free - needs.bytes(sizes.num_pages) - working) >= 0:
        _print_row("left free", [left])
    else:
        advice = f"lower kv_memory, chunk_size or max_seqs{memory_advice()}"
        _print_row("short by", [-left], advice)
    print(f"{'longest':14}{sizes.longest:>12,}   tokens in one sequence")
    print(f"{'max_seqs':14}{sizes.max_seqs:>12,}   sequences in one step")
    if sizes.longest < length:
        print(f"For {length:,} tokens, {remedy(needs, length, sizes.chunk_size)}.")


def _print_row(name: str, sizes: list[int], about: str = "") -> None:
    columns = "".join(f"{format_bytes(size):>12}" for size in sizes)
    print(f"{name:14}{columns}   {about}".rstrip())
