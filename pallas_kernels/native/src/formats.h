// The number formats of weights, activations and pools. They are upcast to float32.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "simd.h"

namespace paged {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
struct Float8 {
  uint8_t bits;
};  // e4m3fn: no infinity, and one NaN of each sign.

enum class Format { kFloat32, kBFloat16, kFloat16, kFloat8 };

// Calls `body` with a value of the format's type.
template <typename F>
INLINE auto with_type(Format format, F&& body) {
  switch (format) {
    case Format::kFloat32:
      return body(float{});
    case Format::kBFloat16:
      return body(BFloat16{});
    case Format::kFloat16:
      return body(Float16{});
    default:
      return body(Float8{});
  }
}

using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

// `a * b + c`. Left to itself, a compiler may round that once in one loop and twice in another.
INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

// GCC splits a portable upcast in two, at three times the cost.
#if defined(__AVX512F__)
INLINE Bits extend(Shorts x) { return (Bits)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE Bits extend(Bytes x) { return (Bits)_mm512_cvtepu8_epi32((__m128i)x); }
#elif defined(__AVX2__)
INLINE Bits extend(Shorts x) { return (Bits)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE Bits extend(Bytes x) { return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)x)); }
#else
INLINE Bits extend(Shorts x) { return __builtin_convertvector(x, Bits); }
INLINE Bits extend(Bytes x) { return __builtin_convertvector(x, Bits); }
#endif

// A float with fewer exponent bits. XLA flushes float32 subnormals, so none is used on the way.
template <int Exponent, int Mantissa>
struct Small {
  static constexpr int kSign = Exponent + Mantissa, kShift = 23 - Mantissa;
  static constexpr uint32_t kBias = (1 << (Exponent - 1)) - 1, kRebias = (127 - kBias) << 23;
  static constexpr float kLeast = 1.f / (1 << (kBias - 1 + Mantissa));

  static INLINE Bits magnitude(Bits x) { return x & ((1 << kSign) - 1); }

  static INLINE Vec upcast_finite(Bits x) {
    const Bits size = magnitude(x);
    const Bits subnormal = (Bits)(__builtin_convertvector((Ints)size, Vec) * kLeast);
    const Bits wide = size < (1u << Mantissa) ? subnormal : (size << kShift) + kRebias;
    return (Vec)(wide | (x >> kSign << 31));
  }

  // Rounds to nearest, ties to even. What is too large becomes `most`.
  static INLINE Bits narrow(Vec x, uint32_t most) {
    const Bits size = (Bits)x & 0x7fffffff;
    const Bits normal = (size - kRebias + (1 << (kShift - 1)) - 1 + (size >> kShift & 1)) >> kShift;
    const Vec rounder = splat(kLeast * (1 << 23));
    const Bits subnormal = (Bits)((Vec)size + rounder) - (Bits)rounder;
    Bits small = size < kRebias + (1 << 23) ? subnormal : normal;
    small = small > most ? Bits{} + most : small;
    small = x != x ? Bits{} + ((1 << kSign) - 1) : small;
    return small | ((Bits)x >> 31 << kSign);
  }
};

INLINE Vec load(const float* from) { return read<Vec>(from); }

INLINE Vec load(const BFloat16* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // One shuffle puts each number in the top of its lane, with zeros below.
  const Bits places = Bits{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)),
                                  (__m256i)places);
#else
  return (Vec)(extend(read<Shorts>(from)) << 16);
#endif
}

INLINE Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  using Halves = __fp16 __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(read<Halves>(from), Vec);
#else
  const Bits x = extend(read<Shorts>(from)), wide = (Bits)Small<5, 10>::upcast_finite(x);
  return (Vec)(Small<5, 10>::magnitude(x) >= 0x7c00 ? wide | 0x7f800000 : wide);
#endif
}

INLINE Vec load(const Float8* from) {
  const Bits x = extend(read<Bytes>(from)), wide = (Bits)Small<4, 3>::upcast_finite(x);
  return (Vec)(Small<4, 3>::magnitude(x) == 0x7f ? wide | 0x7f800000 : wide);
}

INLINE void store(float* to, Vec x) { write(to, x); }

INLINE void store(BFloat16* to, Vec x) {
  const Bits bits = (Bits)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
  write(to, __builtin_convertvector((x != x ? bits | 0x400000 : rounded) >> 16, Shorts));
}

INLINE void store(Float16* to, Vec x) {
  write(to, __builtin_convertvector(Small<5, 10>::narrow(x, /*infinity*/ 0x7c00), Shorts));
}

INLINE void store(Float8* to, Vec x) {
  write(to, __builtin_convertvector(Small<4, 3>::narrow(x, /*448*/ 0x7e), Bytes));
}

// Fewer than a vector's worth, then zeros.
template <typename T>
INLINE Vec load_part(const T* from, int64_t count) {
  T part[kLanes] = {};
  std::memcpy(part, from, count * sizeof(T));
  return load(part);
}

// Writes whole vectors, so `to` gets zeros up to the next multiple of kLanes.
// Without a `scale` nothing is multiplied, as even a 1 would flush a pair of bfloat16 whose bits
// are those of a subnormal float.
template <typename T, typename... Scale>
INLINE void upcast(const T* from, int64_t count, float* to, Scale... scale) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, (load(from + i) * ... * scale));
  if (i < count) store(to + i, (load_part(from + i, count - i) * ... * scale));
}

template <typename T>
INLINE void narrow(const float* from, int64_t count, T* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  if (i < count) {
    T part[kLanes];
    store(part, load_part(from + i, count - i));
    std::memcpy(to + i, part, (count - i) * sizeof(T));
  }
}

// An array of any of the formats. Offsets count elements.
struct Numbers {
  void* data;
  Format format;

  int64_t item_bytes() const {
    return with_type(format, [](auto x) -> int64_t { return sizeof x; });
  }

  char* address(int64_t offset) const { return static_cast<char*>(data) + offset * item_bytes(); }

  // Calls `body` with a pointer to the elements, as their own type.
  template <typename F>
  INLINE void visit(F&& body) const {
    with_type(format, [&](auto x) { body(static_cast<decltype(x)*>(data)); });
  }

  void get(int64_t offset, int64_t count, float* to) const {
    visit([&](auto* x) { upcast(x + offset, count, to); });
  }

  void set(int64_t offset, int64_t count, const float* from) const {
    visit([&](auto* x) { narrow(from, count, x + offset); });
  }

  void clear(int64_t offset, int64_t count) const {
    std::memset(address(offset), 0, count * item_bytes());
  }
};

}  // namespace paged
