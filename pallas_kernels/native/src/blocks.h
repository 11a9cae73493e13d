// GGUF's quantised blocks. A weight is a code, times its group's scale, plus in some types its
// group's offset. Each such product fits in float32, so these give the values that GGUF defines.
//
// Codes are unpacked 32 at a time as bytes, and stored: a vector is widened from memory for free.
#pragma once

#include "formats.h"

namespace paged {

constexpr int kRun = 32;
using Codes = uint8_t __attribute__((vector_size(kRun)));
using Sixteen = uint8_t __attribute__((vector_size(16)));
using FourWords = uint32_t __attribute__((vector_size(16)));

// Makes the compiler read `x` back from memory, where it would rather shuffle registers.
template <typename T>
INLINE void spill(T& x) {
  asm("" : "+m"(x));
}

// One float16, in every lane.
INLINE Vec half(const uint8_t* from) {
  Float16 lanes[kLanes];
  write(lanes, read<uint16_t>(from) + Shorts{});
  return load(lanes);
}

INLINE Vec signed_bytes(const void* from) {
#if defined(__AVX512F__)
  const Ints x = (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from));
#elif defined(__AVX2__)
  const Ints x = (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
#else
  const Ints x = (Ints)(extend(read<Bytes>(from)) << 24) >> 24;
#endif
  return __builtin_convertvector(x, Vec);
}

// The n-th run of fields of `Width` bits, moved up by `Up` bits. Each `Span` runs of bytes hold
// several times as many runs of fields, lowest bits first.
template <int Width, int Up = 0, int Span = 1>
INLINE Codes fields(const uint8_t* packed, int n) {
  using Words = uint32_t __attribute__((vector_size(kRun)));  // x86 cannot shift bytes.
  constexpr int kRuns = 8 / Width * Span;
  const Words x = read<Words>(packed + (n / kRuns * Span + n % Span) * kRun);
  const int down = n % kRuns / Span * Width - Up;
  return (Codes)(down < 0 ? x << -down : x >> down) & uint8_t(((1 << Width) - 1) << Up);
}

// The low halves of 16 bytes, and then their high halves.
INLINE Codes nibbles(const uint8_t* packed) {
#ifdef __AVX2__
  const __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(packed));
  return (Codes)_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4)) & 15;
#else
  const Sixteen halves[] = {read<Sixteen>(packed) & 15, read<Sixteen>(packed) >> 4};
  return read<Codes>(halves);
#endif
}

// All ones where that bit of four bytes is clear.
INLINE Codes clear_bits(const uint8_t* packed) {
  using Longs = uint64_t __attribute__((vector_size(kRun)));
  constexpr uint64_t kEachByte = 0x0101010101010101;
#ifdef __AVX2__
  const Longs from{0, kEachByte, 2 * kEachByte, 3 * kEachByte};
  const Longs x = (Longs)_mm256_shuffle_epi8(_mm256_set1_epi32(read<int>(packed)), (__m256i)from);
#else
  const Longs x = Longs{packed[0], packed[1], packed[2], packed[3]} * kEachByte;
#endif
  return (Codes)((Codes)(x & 0x8040201008040201) == 0);
}

// What the four bits of the IQ4 types stand for.
INLINE Codes levels(Codes codes) {
  static constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
#ifdef __AVX2__
  const __m256i table = _mm256_broadcastsi128_si256(read<__m128i>(kLevels));
  return (Codes)_mm256_shuffle_epi8(table, (__m256i)codes);
#else
  for (int i = 0; i < kRun; ++i) codes[i] = kLevels[codes[i]];
  return codes;
#endif
}

// Each type below unpacks the block at an address. It then has signed `codes`, and a `scale(k)` and
// an `offset(k)` for the group of the k-th weight.
template <int Bytes, bool HasOffsets = false>
struct SmallBlock {
  static constexpr int kWeights = 32, kGroup = 32, kBytes = Bytes;
  static constexpr bool kHasOffsets = HasOffsets;

  INLINE SmallBlock(const uint8_t* block, Codes unpacked) : block(block) {
    write(codes, unpacked);
    spill(codes);
  }
  INLINE Vec scale(int) const { return half(block); }
  INLINE Vec offset(int) const { return half(block + 2); }

  const uint8_t* block;
  alignas(kRun) uint8_t codes[kWeights];
};

struct Q8_0 {
  static constexpr int kWeights = 32, kGroup = 32, kBytes = 34;
  static constexpr bool kHasOffsets = false;
  INLINE Q8_0(const uint8_t* block) : codes(block + 2) {}
  INLINE Vec scale(int) const { return half(codes - 2); }
  const uint8_t* codes;
};

struct Q4_0 : SmallBlock<18> {
  INLINE Q4_0(const uint8_t* x) : SmallBlock(x, nibbles(x + 2) - 8) {}
};

struct Q4_1 : SmallBlock<20, true> {
  INLINE Q4_1(const uint8_t* x) : SmallBlock(x, nibbles(x + 4)) {}
};

struct Q5_0 : SmallBlock<22> {  // Without its fifth bit, a code is less 16.
  INLINE Q5_0(const uint8_t* x) : SmallBlock(x, nibbles(x + 6) | (clear_bits(x + 2) & 0xf0)) {}
};

struct Q5_1 : SmallBlock<24, true> {
  INLINE Q5_1(const uint8_t* x) : SmallBlock(x, nibbles(x + 8) | (~clear_bits(x + 4) & 16)) {}
};

struct IQ4_NL : SmallBlock<18> {
  INLINE IQ4_NL(const uint8_t* x) : SmallBlock(x, levels(nibbles(x + 2))) {}
};

// 256 weights, in groups whose scales are themselves codes.
template <int Bytes, int Group, bool HasOffsets = false>
struct LargeBlock {
  static constexpr int kWeights = 256, kGroup = Group, kBytes = Bytes;
  static constexpr bool kHasOffsets = HasOffsets;

  template <typename F>
  INLINE void set_codes(F nth_run) {
    UNROLL for (int n = 0; n < kWeights / kRun; ++n) write(codes + n * kRun, Codes{nth_run(n)});
    spill(codes);
  }
  INLINE static void set(float (&to)[16], Vec factor, Sixteen small) {
    spill(small);
    for (int i = 0; i < kWeights / kGroup; i += kLanes) {
      store(to + i, signed_bytes(reinterpret_cast<uint8_t*>(&small) + i) * factor);
    }
    spill(to);
  }
  INLINE Vec scale(int k) const { return splat(scales[k / kGroup]); }
  INLINE Vec offset(int k) const { return splat(offsets[k / kGroup]); }

  alignas(kCacheLine) uint8_t codes[kWeights];
  float scales[16], offsets[16];
};

struct Q2_K : LargeBlock<84, 16, true> {
  INLINE Q2_K(const uint8_t* x) {
    set_codes([&](int n) { return fields<2>(x + 16, n); });
    set(scales, half(x + 80), read<Sixteen>(x) & 15);
    set(offsets, -half(x + 82), read<Sixteen>(x) >> 4);
  }
};

struct Q3_K : LargeBlock<110, 16> {
  INLINE Q3_K(const uint8_t* x) {
    set_codes([&](int n) { return (fields<2>(x + 32, n) | fields<1, 2>(x, n)) - 4; });
    const uint32_t a = read<uint32_t>(x + 96), b = read<uint32_t>(x + 100),
                   c = read<uint32_t>(x + 104);
    const FourWords low{a, b, a >> 4, b >> 4}, high{c << 4, c << 2, c, c >> 2};
    set(scales, half(x + 108), (Sixteen)((low & 0x0f0f0f0f) | (high & 0x30303030)) - 32);
  }
};

// Of eight scales, and of eight minima, the first four lend their top bits to the others.
template <int Bytes>
struct SixBitScales : LargeBlock<Bytes, 32, true> {
  INLINE SixBitScales(const uint8_t* x) {
    auto eight = [](uint32_t first, uint32_t low) {
      const uint32_t last = (low & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
      return (Sixteen)FourWords{first & 0x3f3f3f3f, last, 0, 0};
    };
    const uint32_t low = read<uint32_t>(x + 12);
    this->set(this->scales, half(x), eight(read<uint32_t>(x + 4), low));
    this->set(this->offsets, -half(x + 2), eight(read<uint32_t>(x + 8), low >> 4));
  }
};

struct Q4_K : SixBitScales<144> {
  INLINE Q4_K(const uint8_t* x) : SixBitScales(x) {
    set_codes([&](int n) { return fields<4>(x + 16, n); });
  }
};

struct Q5_K : SixBitScales<176> {
  INLINE Q5_K(const uint8_t* x) : SixBitScales(x) {
    set_codes([&](int n) { return fields<4>(x + 48, n) | fields<1, 4>(x + 16, n); });
  }
};

struct Q6_K : LargeBlock<210, 16> {
  INLINE Q6_K(const uint8_t* x) {
    set_codes([&](int n) { return (fields<4, 0, 2>(x, n) | fields<2, 4>(x + 128, n)) - 32; });
    set(scales, half(x + 208), read<Sixteen>(x + 192));
  }
};

struct IQ4_XS : LargeBlock<136, 32> {
  INLINE IQ4_XS(const uint8_t* x) {
    set_codes([&](int n) { return levels(nibbles(x + 8 + 16 * n)); });
    const uint32_t high = read<uint16_t>(x + 2), low = read<uint32_t>(x + 4);
    uint64_t eight = 0;
    UNROLL for (int i = 0; i < 8; ++i) {
      eight |= uint64_t{(low >> 4 * i & 15) | (high >> 2 * i & 3) << 4} << 8 * i;
    }
    set(scales, half(x), (Sixteen)FourWords{uint32_t(eight), uint32_t(eight >> 32), 0, 0} - 32);
  }
};

// Calls `body(k, weights)` for each vector of the group that begins at `first`.
template <typename Block, typename F>
INLINE void each_vector(const Block& block, int first, F body) {
  const Vec scale = block.scale(first);
  Vec offset = -Vec{};  // Adding it changes no bit.
  if constexpr (Block::kHasOffsets) offset = block.offset(first);
  UNROLL for (int k = first; k < first + Block::kGroup; k += kLanes) {
    body(k, signed_bytes(block.codes + k) * scale + offset);
  }
}

// `sum`, plus the products of that group with `x`.
template <typename Block>
INLINE Vec add_group(const Block& block, int first, const float* x, Vec sum) {
  if constexpr (Block::kHasOffsets) {
    each_vector(block, first, [&](int k, Vec weights) { sum += weights * load(x + k); });
    return sum;
  } else {  // One multiplication by the scale serves the whole group.
    Vec part = signed_bytes(block.codes + first) * load(x + first);
    UNROLL for (int k = first + kLanes; k < first + Block::kGroup; k += kLanes) {
      part += signed_bytes(block.codes + k) * load(x + k);
    }
    return sum + part * block.scale(first);
  }
}

}  // namespace paged
