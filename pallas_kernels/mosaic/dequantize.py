"""Dequantizes blocks from shared memory into registers, to the values of ``xla/dequantize.py``.

A *piece* is eight neighbouring weights of a block, of which each of four lanes takes two.
"""

import functools
from collections.abc import Callable, Iterator

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.blocks import IQ4_LEVELS, WORD, BlockType
from pallas_kernels.mosaic import lanes, ops
from pallas_kernels.mosaic.lanes import LANES, LAYOUT, Lanes
from pallas_kernels.mosaic.ops import Ref
from pallas_kernels.target import Target

Pair = tuple[Lanes, Lanes]  # A piece's even weights, and its odd ones.

_MANTISSA = 23  # Bits, in float32.


def pieces(
    target: Target, kind: BlockType, words: Ref, first: Array | int, weights: int
) -> Iterator[Pair]:
    """Yields the first ``weights`` of each of 64 rows, whose blocks start at word ``first``."""
    for nth in range(weights // kind.weights):
        block = _Block(target, words, first, nth * kind.nbytes)
        yield from _DECODERS[kind](block)


class _Block:
    """One block of each row. Places are in bytes from its start, and each word is loaded once."""

    def __init__(self, target: Target, words: Ref, first: Array | int, start: int) -> None:
        def index(at: int) -> Array | int:
            return first + (start + at) // WORD.itemsize

        @functools.cache
        def spread(at: int) -> Lanes:
            return ops.load(words.at[:, pl.ds(index(at), LANES)], LAYOUT)

        @functools.cache
        def shared(at: int) -> Lanes:
            column = ops.load(words.at[:, index(at)], LAYOUT.reduce(1))
            return plgpu.layout_cast(lax.broadcast_in_dim(column, lanes.SHAPE, (0,)), LAYOUT)

        self.target, self._spread, self._shared = target, spread, shared

    def codes(self, at: int) -> Lanes:
        """Loads eight bytes, two in each lane."""
        return _bits(self._spread(at))

    def word(self, at: int) -> Lanes:
        """Loads two bytes, the same in every lane."""
        return _bits(self._shared(at))

    def byte(self, at: int) -> Lanes:
        """Loads a byte into every lane. The bits above it may be the next byte's."""
        return self.word(at - 1) >> 8 if at % 2 else self.word(at)

    def half(self, at: int) -> Lanes:
        return self._shared(at).astype(jnp.float32)

    def number(self, word: Lanes, shift: int, bits: int, zero: int = 0) -> Lanes:
        """Returns those bits less ``zero``, as float32. Eight bits are signed.

        A GPU converts integers slowly. Left where they are, in the mantissa of the power of two
        whose bit ``shift`` is worth one, they need only a subtraction.
        """
        exponent, sign = _MANTISSA - shift, 128 if bits == 8 else 0
        mask, power = (1 << bits) - 1 << shift, 127 + exponent << _MANTISSA | sign << shift
        biased = lanes.logic(self.target, lambda a, b, c: a & b ^ c, word, mask, power)
        return lax.bitcast_convert_type(biased, jnp.float32) - float(2**exponent + sign + zero)

    def scaled(
        self,
        codes: Lanes,
        shift: int,
        bits: int,
        scale: Lanes,
        zero: int = 0,
        minimum: Lanes | None = None,
    ) -> Pair:
        """Returns the weights whose codes are at ``shift`` in each of two bytes."""
        even, odd = (self.number(codes, at, bits, zero) * scale for at in (shift, shift + 8))
        return (even, odd) if minimum is None else (even - minimum, odd - minimum)

    def joined(self, low: Lanes, shift: int, bits: int, top: Lanes, top_shift: int) -> Lanes:
        """Puts ``bits`` bits of ``low`` below bits of ``top``, in each of two bytes."""
        low = low >> shift if shift else low
        top = top >> top_shift - bits if top_shift > bits else top << bits - top_shift
        mask = 0x101 * ((1 << bits) - 1)
        return lanes.logic(self.target, lambda a, b, c: a & b | ~b & c, low, mask, top)


def _bits(words: Array) -> Array:
    return lax.bitcast_convert_type(words, jnp.uint16).astype(jnp.int32)


def _q8_0(block: _Block) -> Iterator[Pair]:
    scale = block.half(0)
    for at in range(2, 34, 8):
        yield block.scaled(block.codes(at), 0, 8, scale)


def _q4(block: _Block, has_minimum: bool) -> Iterator[Pair]:
    scale, minimum = block.half(0), -block.half(2) if has_minimum else None
    first, zero = (4, 0) if has_minimum else (2, 8)
    for piece in range(4):
        codes = block.codes(first + piece % 2 * 8)
        yield block.scaled(codes, piece // 2 * 4, 4, scale, zero, minimum)


def _q5(block: _Block, has_minimum: bool) -> Iterator[Pair]:
    scale, minimum = block.half(0), -block.half(2) if has_minimum else None
    first, zero = (4, 0) if has_minimum else (2, 16)
    lane = ops.iota(lanes.SHAPE, 1, LAYOUT)
    for piece in range(4):
        # A piece's fifth bits are one byte. Multiplying copies the odd weight's to the next byte.
        top = (block.byte(first + piece) >> 2 * lane & 3) * 0x81
        codes = block.joined(block.codes(first + 4 + piece % 2 * 8), piece // 2 * 4, 4, top, 0)
        yield block.scaled(codes, 0, 5, scale, zero, minimum)


def _q2_k(block: _Block) -> Iterator[Pair]:
    factors = block.half(80), block.half(82)
    for group in range(16):
        scale, minimum = (block.number(block.byte(group), 4 * i, 4) * factors[i] for i in range(2))
        for at in (group % 2 * 16, group % 2 * 16 + 8):
            codes = block.codes(16 + group // 8 * 32 + at)
            yield block.scaled(codes, group // 2 % 4 * 2, 2, scale, minimum=minimum)


def _q3_k(block: _Block) -> Iterator[Pair]:
    factor = block.half(108)
    for group in range(16):
        low, top = block.byte(96 + group % 8), block.byte(104 + group % 4)
        six_bits = block.joined(low, group // 8 * 4, 4, top, group // 4 * 2)
        scale = block.number(six_bits, 0, 6, zero=32) * factor
        for at in (group % 2 * 16, group % 2 * 16 + 8):
            low = block.codes(32 + group // 8 * 32 + at)
            codes = block.joined(low, group // 2 % 4 * 2, 2, block.codes(at), group // 2)
            yield block.scaled(codes, 0, 3, scale, zero=4)


def _six_bit_scales(block: _Block) -> Iterator[Pair]:
    """Yields each group's scale and minimum. The first four lend their top bits to the others."""
    factors = block.half(0), block.half(2)

    def two(group: int, which: int) -> Pair:
        codes = block.word(4 + 4 * which + group % 4)
        if group >= 4:
            codes = block.joined(block.word(8 + group), 4 * which, 4, codes, 6)
        return block.scaled(codes, 0, 6, factors[which])

    for group in range(0, 8, 2):
        yield from zip(two(group, 0), two(group, 1), strict=True)


def _q4_k(block: _Block) -> Iterator[Pair]:
    for group, (scale, minimum) in enumerate(_six_bit_scales(block)):
        for at in range(0, 32, 8):
            codes = block.codes(16 + group // 2 * 32 + at)
            yield block.scaled(codes, group % 2 * 4, 4, scale, minimum=minimum)


def _q5_k(block: _Block) -> Iterator[Pair]:
    for group, (scale, minimum) in enumerate(_six_bit_scales(block)):
        for at in range(0, 32, 8):
            low = block.codes(48 + group // 2 * 32 + at)
            codes = block.joined(low, group % 2 * 4, 4, block.codes(16 + at), group)
            yield block.scaled(codes, 0, 5, scale, minimum=minimum)


def _q6_k(block: _Block) -> Iterator[Pair]:
    factor = block.half(208)
    for group in range(8):
        half, quarter = divmod(group, 4)
        scales = block.scaled(block.word(192 + 2 * group), 0, 8, factor)
        for at in range(0, 32, 8):
            low, top = half * 64 + quarter % 2 * 32 + at, 128 + half * 32 + at
            codes = block.joined(
                block.codes(low), quarter // 2 * 4, 4, block.codes(top), quarter * 2
            )
            yield block.scaled(codes, 0, 6, scales[at // 16], zero=32)


def _levels(block: _Block, first: int, scale: Lanes) -> Iterator[Pair]:
    """Yields the 32 weights whose nibbles, from byte ``first`` on, choose among the IQ4 levels."""
    pick = functools.partial(lanes.pick_bytes, block.target)
    sizes = bytes(map(abs, IQ4_LEVELS))
    table = [int.from_bytes(sizes[at : at + 4], "little") for at in range(0, 16, 4)]

    def four(nibbles: Lanes) -> Lanes:
        # The first eight levels are the negative ones. Every size is under 128, so a nibble picks
        # 0 from the wrong half of the table. Adding 128 to each byte keeps borrows out of the next.
        positive = pick(table[2], table[3], nibbles ^ 0x8888)
        return positive - pick(table[0], table[1], nibbles) - 0x7F7F7F80  # Plus 0x80808080.

    def weight(levels: Lanes, byte: int) -> Lanes:
        biased = pick(levels, 127 + _MANTISSA << _MANTISSA, 0x7440 + byte)  # As in `number`.
        return (lax.bitcast_convert_type(biased, jnp.float32) - float(2**_MANTISSA + 128)) * scale

    both = [four(block.codes(at)) for at in (first, first + 8)]
    for nibble in range(2):
        for levels in both:
            yield weight(levels, nibble), weight(levels, nibble + 2)


def _iq4_xs(block: _Block) -> Iterator[Pair]:
    factor = block.half(0)
    for group in range(8):
        low, top = block.byte(4 + group // 2), block.byte(2 + group // 4)
        six_bits = block.joined(low, group % 2 * 4, 4, top, group % 4 * 2)
        yield from _levels(block, 8 + 16 * group, block.number(six_bits, 0, 6, zero=32) * factor)


_DECODERS: dict[BlockType, Callable[[_Block], Iterator[Pair]]] = {
    BlockType.Q4_0: functools.partial(_q4, has_minimum=False),
    BlockType.Q4_1: functools.partial(_q4, has_minimum=True),
    BlockType.Q5_0: functools.partial(_q5, has_minimum=False),
    BlockType.Q5_1: functools.partial(_q5, has_minimum=True),
    BlockType.Q8_0: _q8_0,
    BlockType.Q2_K: _q2_k,
    BlockType.Q3_K: _q3_k,
    BlockType.Q4_K: _q4_k,
    BlockType.Q5_K: _q5_k,
    BlockType.Q6_K: _q6_k,
    BlockType.IQ4_NL: lambda block: _levels(block, 2, block.half(0)),
    BlockType.IQ4_XS: _iq4_xs,
}
KINDS = tuple(_DECODERS)  # Not MXFP4, in which every other block begins within a word.
