"""Rounds heads in registers to the codes and scales of ``formats/scaled.py``."""

from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import vector

from pallas_kernels.formats.scaled import Code, round_vectors
from pallas_kernels.mosaic import ops
from pallas_kernels.mosaic.ops import Layout
from pallas_kernels.target import Target

Heads = Annotated[Array, "heads dim"]  # float32, in an `ops.head_layout`.


def encode(target: Target, x: Heads, code: Code, layout: Layout) -> tuple[Array, Array]:
    """Returns each head's codes and its scale."""
    shape = x.shape[0], x.shape[1] // code.per_byte

    def spread(each: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(each, shape, (0,)), layout)

    return round_vectors(_hadamard(target, x, layout) if code.is_mixed else x, code, spread)


def _hadamard(target: Target, x: Heads, layout: Layout) -> Heads:
    """The transform as butterflies. These kernels take only head dims that are powers of two."""
    dim, column = x.shape[1], ops.iota(x.shape, 1, layout)
    for distance in (1 << stage for stage in range(dim.bit_length() - 1)):
        x = _partners(target, x, distance, layout) + jnp.where(column & distance == 0, x, -x)
    return x * dim**-0.5


def _partners(target: Target, x: Heads, distance: int, layout: Layout) -> Heads:
    """Puts column ``i ^ distance`` in the place of column ``i``."""
    if target.interpreted:
        return x.reshape(len(x), -1, 2, distance)[:, :, ::-1].reshape(x.shape)

    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout)
    )
    def swap(_: Any, heads: Any) -> Any:
        # A tile's columns run first along a lane's vector, and then across the lanes.
        registers, length = heads.registers, heads.layout.vector_length
        tile_width = heads.layout.base_tile_shape[1]

        def partner(own: Any) -> Any:
            if distance < length:
                return vector.shuffle(own, own, [i ^ distance for i in range(length)])
            numbers = (vector.extract(own, [], [i]) for i in range(length))
            theirs = [mgpu.utils.shfl_bfly(number, distance // length) for number in numbers]
            return vector.from_elements(own.type, theirs)

        if distance < tile_width:
            swapped = np.vectorize(partner, [object])(registers)
        else:
            swapped = registers[:, np.arange(registers.shape[1]) ^ distance // tile_width]
        return mgpu.FragmentedArray(_registers=swapped, _layout=heads.layout, _is_signed=None)

    return swap(x)
