"""Arrays in which the four lanes that share a row of a ``wgmma`` operand hold one column each.

A lane's place in that operand is two neighbouring columns of every eight. In quantised blocks
those two weights come from one 16-bit word, so a lane can dequantize its own with no shuffle.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.target import Target

ROWS, LANES = SHAPE = 64, 4
LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling((SHAPE, (16, LANES), (8, LANES), (1,))),
    warp_dims=(-7,),
    lane_dims=(-3, -2),
    vector_dim=-1,
)

Lanes = Annotated[Array, "64 4"]


def logic(target: Target, function: Callable[[Any, Any, Any], Any], *three: Lanes | int) -> Lanes:
    """Computes a bitwise function in one instruction, where the compiler would spend several."""
    if target.interpreted:
        return function(*three)
    truth_table = function(0xF0, 0xCC, 0xAA) & 0xFF
    return _instruction(f"lop3.b32 $0, $1, $2, $3, {truth_table};", *three)


def pick_bytes(target: Target, low: Lanes | int, high: Lanes | int, choice: Lanes | int) -> Lanes:
    """Each of four nibbles of ``choice`` picks one of the eight bytes of two int32.

    A nibble from 8 up gives that byte's sign instead: 0 or 255.
    """
    if not target.interpreted:
        return _instruction("prmt.b32 $0, $1, $2, $3;", low, high, choice)
    low, high, choice = (jnp.full(SHAPE, x)[..., None] for x in (low, high, choice))
    nth = jnp.arange(4)
    nibbles = choice >> 4 * nth & 15
    picked = jnp.where(nibbles & 4, high, low) >> 8 * (nibbles & 3) & 255
    picked = jnp.where(nibbles & 8, (picked >> 7) * 255, picked)
    return (picked << 8 * nth).sum(axis=2, dtype=jnp.int32)


def interleave(target: Target, pairs: Sequence[tuple[Lanes, Lanes]]) -> Array:
    """Joins each pair of even and odd columns into eight. No value changes lane."""
    shape = ROWS, 2 * LANES * len(pairs)
    if target.interpreted:
        return jnp.stack([jnp.stack(pair, axis=2) for pair in pairs], axis=1).reshape(shape)
    layout = plgpu.Layout.WGMMA

    @plgpu.inline_mgpu(
        arg_types=([(LAYOUT, LAYOUT)] * len(pairs),),
        return_type=plgpu.ShapeDtypeStruct(shape, np.dtype("float32"), layout),
    )
    def join(_: Any, pairs: Any) -> Any:
        two = ir.VectorType.get((2,), ir.F32Type.get())
        registers = np.empty(layout.to_mgpu().registers_shape(shape), object)
        registers.flat = [
            vector.from_elements(two, [vector.extract(x, [], [0]) for x in both])
            for even, odd in pairs
            for both in zip(even.registers.flat, odd.registers.flat, strict=True)
        ]
        return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    return join(list(pairs))


def _instruction(ptx: str, *operands: Lanes | int) -> Lanes:
    """Runs PTX on int32, whose result is ``$0``."""

    def one(*registers: Any) -> Any:
        scalars = [vector.extract(x, [], [0]) for x in registers]
        result = llvm.inline_asm(scalars[0].type, scalars, ptx, "=r" + ",r" * len(scalars))
        return vector.broadcast(registers[0].type, result)

    @plgpu.inline_mgpu(
        arg_types=(LAYOUT,) * len(operands),
        return_type=plgpu.ShapeDtypeStruct(SHAPE, np.dtype("int32"), LAYOUT),
    )
    def each(_: Any, *arrays: Any) -> Any:
        registers = np.frompyfunc(one, len(arrays), 1)(*(x.registers for x in arrays))
        return mgpu.FragmentedArray(_registers=registers, _layout=LAYOUT.to_mgpu(), _is_signed=True)

    return each(*(plgpu.layout_cast(jnp.full(SHAPE, x, jnp.int32), LAYOUT) for x in operands))
