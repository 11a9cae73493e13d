// GGUF's quantised blocks, read from kLanes rows at once with a row in each lane, so that unpacking
// the scales is shared as widely as unpacking the codes.
//
// A weight is `(code - kZero) * scale * factor + offset`. Each type below gives:
//   codes(i)    the codes of weights 4i to 4i + 3, as the bytes of each lane
//   scale(g)    an integer for each group of kGroup weights, in blocks of 256
//   factor()    a float for the block
//   offset(g)   a float for each group, in types that have kOffsets of them
#pragma once

#include <stdexcept>

#include "columns.h"

namespace paged {

template <int Weights, int Bytes, int Group, int Zero = 0, bool HasOffsets = false>
struct BlockShape {
  static constexpr int kWeights = Weights, kBytes = Bytes, kGroup = Group, kZero = Zero;
  static constexpr int kOffsets = HasOffsets ? Weights / Group : 0;
  static constexpr bool kHasScales = Weights > Group;
  static constexpr bool kSignedCodes = false;
  // Of `|code - kZero| * scale`. Q4_K comes to 15 * 63, and three types pass it.
  static constexpr int kWeightBound = 1024;
};

template <int Count>
using Words = std::array<Bits, Count>;

// The i-th four fields of `Width` bits, each in its own byte and moved up by `Up` bits. Each `Run`
// bytes of `packed` hold several runs of as many fields, lowest bits first.
template <int Width, int Run, int Up = 0>
INLINE Bits fields(const Bits* packed, int i) {
  constexpr int kWords = Run / 4, kRuns = 8 / Width;
  const Bits x = packed[i / (kWords * kRuns) * kWords + i % kWords];
  const int down = i / kWords % kRuns * Width - Up;
  return (down < 0 ? x << -down : x >> down) & (((1u << Width) - 1) << Up) * 0x01010101;
}

// `count` bits of each lane, from bit `first`.
INLINE Ints bit_field(Bits x, int first, int count) {
  return (Ints)(x >> first & ((1u << count) - 1));
}

// Bits 4i to 4i + 3 of each lane, as the fifth bits of its four bytes.
INLINE Bits fifth_bits(Bits x, int i) { return (x >> 4 * i & 15) * 0x02040810 & 0x10101010; }

// What the four bits of the IQ4 types stand for.
INLINE Bits levels(Bits codes) {
  static constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
  return look_up(kLevels, codes);
}

// 32 weights. The block begins with its factor, and ends with its `CodeWords` words of codes.
template <int Bytes, int CodeWords, int Zero, bool HasOffsets = false>
struct SmallBlock : BlockShape<32, Bytes, 32, Zero, HasOffsets> {
  INLINE SmallBlock(Column x)
      : head(x.words<4>(0)), packed(x.words<CodeWords>(Bytes - 4 * CodeWords)) {}
  INLINE Bits nibbles(int i) const { return fields<4, 16>(packed.data(), i); }
  INLINE Vec factor() const { return low_float16(head[0]); }
  INLINE Vec offset(int) const { return low_float16(head[0] >> 16); }

  const Words<4> head;
  const Words<CodeWords> packed;
};

struct Q8_0 : SmallBlock<34, 8, 0> {
  using SmallBlock::SmallBlock;
  static constexpr bool kSignedCodes = true;
  INLINE Bits codes(int i) const { return packed[i]; }
};

struct Q4_0 : SmallBlock<18, 4, 8> {
  using SmallBlock::SmallBlock;
  INLINE Bits codes(int i) const { return nibbles(i); }
};

struct Q4_1 : SmallBlock<20, 4, 0, true> {
  using SmallBlock::SmallBlock;
  INLINE Bits codes(int i) const { return nibbles(i); }
};

struct Q5_0 : SmallBlock<22, 4, 16> {
  using SmallBlock::SmallBlock;
  INLINE Bits codes(int i) const {
    return nibbles(i) | (i < 4 ? fifth_bits(head[0], i + 4) : fifth_bits(head[1], i - 4));
  }
};

struct Q5_1 : SmallBlock<24, 4, 0, true> {
  using SmallBlock::SmallBlock;
  INLINE Bits codes(int i) const { return nibbles(i) | fifth_bits(head[1], i); }
};

struct IQ4_NL : SmallBlock<18, 4, 0> {
  using SmallBlock::SmallBlock;
  static constexpr bool kSignedCodes = true;
  INLINE Bits codes(int i) const { return levels(nibbles(i)); }
};

// The block begins with an exponent byte. Its codes are floats of four bits, doubled to be whole.
struct MXFP4 : SmallBlock<17, 4, 0> {
  using SmallBlock::SmallBlock;
  static constexpr bool kSignedCodes = true;
  INLINE Bits codes(int i) const {
    static constexpr int8_t kDoubled[16] = {0, 1,  2,  3,  4,  6,  8,  12,
                                            0, -1, -2, -3, -4, -6, -8, -12};
    return look_up(kDoubled, nibbles(i));
  }
  // Half of 2^(exponent - 127). The two that would be subnormal are zero, as XLA would flush them.
  INLINE Vec factor() const {
    const Ints halved = bit_field(head[0], 0, 8) - 1;
    return (Vec)((halved > 0 ? halved : Ints{}) << 23);
  }
};

struct Q2_K : BlockShape<256, 84, 16, 0, true> {
  INLINE Q2_K(Column x)
      : scales(x.words<4>(0)), packed(x.words<16>(16)), factors(x.words<4>(68)[3]) {}
  INLINE Bits codes(int i) const { return fields<2, 32>(packed.data(), i); }
  INLINE Ints scale(int g) const { return bit_field(scales[g / 4], g % 4 * 8, 4); }
  INLINE Vec factor() const { return low_float16(factors); }
  INLINE Vec offset(int g) const {
    return to_floats(bit_field(scales[g / 4], g % 4 * 8 + 4, 4)) * -low_float16(factors >> 16);
  }

  const Words<4> scales;
  const Words<16> packed;
  const Bits factors;
};

struct Q3_K : BlockShape<256, 110, 16, 4> {
  // The last 16 bytes are read twice over, so that the scales begin at a word.
  INLINE Q3_K(Column x)
      : high(x.words<8>(0)),
        low(x.words<16>(32)),
        scales(x.words<4>(92)),
        last(x.words<4>(94)[3]) {}
  INLINE Bits codes(int i) const {
    return fields<2, 32>(low.data(), i) | fields<1, 32, 2>(high.data(), i);
  }
  INLINE Ints scale(int g) const {
    const Bits four = fields<4, 8>(&scales[1], g / 4) | fields<2, 4, 4>(&scales[3], g / 4);
    return bit_field(four, g % 4 * 8, 6) - 32;
  }
  INLINE Vec factor() const { return low_float16(last >> 16); }

  const Words<8> high;
  const Words<16> low;
  const Words<4> scales;
  const Bits last;
};

// Of eight scales, and of eight minima, the first four lend their top bits to the others.
template <int Bytes>
struct SixBitScales : BlockShape<256, Bytes, 32, 0, true> {
  INLINE SixBitScales(Column x) : head(x.words<4>(0)), low(x.words<32>(Bytes - 128)) {}
  INLINE Ints scale(int g) const { return six_bits(head[1], head[3], g); }
  INLINE Vec factor() const { return low_float16(head[0]); }
  INLINE Vec offset(int g) const {
    return to_floats(six_bits(head[2], head[3] >> 4, g)) * -low_float16(head[0] >> 16);
  }
  INLINE static Ints six_bits(Bits first, Bits low_bits, int g) {
    const Bits last = (low_bits & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
    return bit_field(g < 4 ? first : last, g % 4 * 8, 6);
  }

  const Words<4> head;
  const Words<32> low;
};

struct Q4_K : SixBitScales<144> {
  using SixBitScales::SixBitScales;
  INLINE Bits codes(int i) const { return fields<4, 32>(low.data(), i); }
};

struct Q5_K : SixBitScales<176> {
  static constexpr int kWeightBound = 31 * 63;
  INLINE Q5_K(Column x) : SixBitScales(x), high(x.words<8>(16)) {}
  INLINE Bits codes(int i) const {
    return fields<4, 32>(low.data(), i) | fields<1, 32, 4>(high.data(), i);
  }

  const Words<8> high;
};

struct Q6_K : BlockShape<256, 210, 16, 32> {
  static constexpr int kWeightBound = 32 * 128;
  INLINE Q6_K(Column x)
      : low(x.words<32>(0)),
        high(x.words<16>(128)),
        scales(x.words<4>(192)),
        last(x.words<4>(194)[3]) {}
  INLINE Bits codes(int i) const {
    return fields<4, 64>(low.data(), i) | fields<2, 32, 4>(high.data(), i);
  }
  INLINE Ints scale(int g) const { return (Ints)(scales[g / 4] << (24 - g % 4 * 8)) >> 24; }
  INLINE Vec factor() const { return low_float16(last >> 16); }

  const Words<32> low;
  const Words<16> high;
  const Words<4> scales;
  const Bits last;
};

struct IQ4_XS : BlockShape<256, 136, 32> {
  static constexpr int kWeightBound = 127 * 32;
  static constexpr bool kSignedCodes = true;
  INLINE IQ4_XS(Column x) : head(x.words<4>(0)), packed(x.words<32>(8)) {}
  INLINE Bits codes(int i) const { return levels(fields<4, 16>(packed.data(), i)); }
  INLINE Ints scale(int g) const {
    return (bit_field(head[1], 4 * g, 4) | bit_field(head[0], 16 + 2 * g, 2) << 4) - 32;
  }
  INLINE Vec factor() const { return low_float16(head[0]); }

  const Words<4> head;
  const Words<32> packed;
};

template <typename T>
struct Named {
  using Type = T;
};

// Calls `body` with the `Named` type that GGUF numbers `kind`.
template <typename F>
auto with_block_type(int32_t kind, F&& body) {
  // clang-format off
  switch (kind) {
    case 2: return body(Named<Q4_0>{});
    case 3: return body(Named<Q4_1>{});
    case 6: return body(Named<Q5_0>{});
    case 7: return body(Named<Q5_1>{});
    case 8: return body(Named<Q8_0>{});
    case 10: return body(Named<Q2_K>{});
    case 11: return body(Named<Q3_K>{});
    case 12: return body(Named<Q4_K>{});
    case 13: return body(Named<Q5_K>{});
    case 14: return body(Named<Q6_K>{});
    case 20: return body(Named<IQ4_NL>{});
    case 23: return body(Named<IQ4_XS>{});
    case 39: return body(Named<MXFP4>{});
    default: throw std::invalid_argument("a matrix has an unknown type of block");
  }
  // clang-format on
}

}  // namespace paged
