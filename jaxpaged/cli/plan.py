"""Says how much memory a model's weights and pools need, from its config alone."""

import argparse
import math
from typing import Any

import jax

from jaxpaged import sharding, validate
from jaxpaged.cache.paged import policies_by_group
from jaxpaged.cli import flags
from jaxpaged.dtypes import resolve_dtype, resolve_kv_dtype
from jaxpaged.engine.sizing import Needs, default_chunk_size
from jaxpaged.io.checkpoint import load_config
from jaxpaged.memory import format_bytes
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.decoder import Decoder
from jaxpaged.models.layout import split_axis
from jaxpaged.models.weights import Weights

_FLAGS = ("dtype", "kv_dtype", "page_size", "chunk_size", "retention", "overrides")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, a folder or a .gguf file")
    parser.add_argument(
        "--max-len", type=int, help="tokens a sequence; by default the model's most"
    )
    parser.add_argument("--max-seqs", type=int, default=1, help="sequences of that length")
    parser.add_argument("--devices", type=int, default=1, help='the size of the "model" axis')
    flags.add(parser, "engine", _FLAGS)


def run(arguments: argparse.Namespace) -> None:
    options = flags.given(arguments, _FLAGS)
    config = load_config(arguments.model, overrides=options.get("overrides"))
    devices = validate.integer("--devices", arguments.devices)
    mesh: Any = jax.sharding.AbstractMesh((devices,), (sharding.AXIS,))
    config = config.on_mesh(mesh)
    spec, dtype = config.kv_spec, resolve_dtype(options.get("dtype"))
    needs = Needs(
        spec,
        validate.integer("--page-size", options.get("page_size", 16)),
        resolve_kv_dtype(options.get("kv_dtype", dtype)),
        policies_by_group(spec, options.get("retention")),
    )
    length = spec.max_positions if arguments.max_len is None else arguments.max_len
    length = validate.integer("--max-len", length, most=spec.max_positions)
    seqs = validate.integer("--max-seqs", arguments.max_seqs)
    chunk = validate.integer("--chunk-size", options.get("chunk_size", default_chunk_size()))

    pools, (parameters, own) = needs.pools(seqs, length, chunk), _count_parameters(config)
    weights = own * dtype.itemsize
    dense = {group: seqs * length * needs.page_bytes(group) // needs.page_size for group in pools}
    rows = [("weights", weights, weights, f"{parameters:,} parameters in {dtype}")]
    for group, pages in pools.items():
        about = f"{pages:,} pages in {needs.dtype}, for {len(spec.owners(group))} layers"
        if pages > (most := needs.most_pages(group)):
            about += f"; over the limit of {most:,} pages, so use more devices or fewer sequences"
        rows.append((f"{group} pool", needs.bytes({group: pages}), dense[group], about))
    rows.append(("total", weights + needs.bytes(pools), weights + sum(dense.values()), ""))

    print(f"{arguments.model}: {seqs:,} x {length:,} tokens, in chunks of {chunk:,}")
    print(f"{f'each of {devices}' if devices > 1 else '':14}{'paged':>12}{'dense':>12}")
    for name, paged, contiguous, about in rows:
        print(
            f"{name:14}{format_bytes(paged):>12}{format_bytes(contiguous):>12}   {about}".rstrip()
        )


def _count_parameters(config: ModelConfig) -> tuple[int, int]:
    """In all, and on each device."""
    mesh, counts = config.kv_spec.mesh, []

    def count(name: str, shape: tuple[int, ...]) -> Any:
        parts = 1 if split_axis(name, shape, mesh) is None else sharding.devices(mesh)
        counts.append((math.prod(shape), math.prod(shape) // parts))

    Decoder(config, Weights(count))
    total, own = map(sum, zip(*counts, strict=True))
    return total, own
