// Vectors in 8 and 4 bits, each with a scale. formats/scaled.py defines them.
#pragma once

#include <cmath>

#include "formats.h"

namespace paged {

struct Int8 {
  int8_t bits;
};

// The code of one half of an int4 vector, in a byte that it shares with the other half's.
template <int Half>
struct Nibble {
  uint8_t bits;
};

INLINE Vec load(const Int8* from) {
#if defined(__AVX512F__)
  return to_floats((Ints)_mm512_cvtepi8_epi32(read<__m128i>(from)));
#elif defined(__AVX2__)
  return to_floats((Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  return to_floats((Ints)(extend(read<Bytes>(from)) << 24) >> 24);
#endif
}

#if defined(__AVX512F__)
// Returns the code in the low four bits of each lane, which are all that a permutation looks at.
INLINE Vec nibble_levels(Bits x, float times = 1) {
  const Vec levels = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
  return _mm512_permutexvar_ps((__m512i)x, levels * times);
}
#endif

template <int Half>
INLINE Vec load(const Nibble<Half>* from) {
  const Bits bytes = extend(read<Bytes>(from));
#if defined(__AVX512F__)
  return nibble_levels(bytes >> 4 * Half);
#else
  return to_floats((Ints)(bytes << (28 - 4 * Half)) >> 28);
#endif
}

template <typename T>
constexpr bool kIsNibble = std::is_same_v<T, Nibble<0>> || std::is_same_v<T, Nibble<1>>;

// A vector's word is one float32 scale, or in int4 a bfloat16 for each half.
INLINE Vec scales_in(Bits words, bool has_halves, int half) {
  return (Vec)(!has_halves ? words : half ? words & 0xffff0000 : words << 16);
}

INLINE Ints lane_numbers() {
  Ints numbers;
  UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// The stages of the transform whose pairs lie within one register.
template <int Distance = 1>
INLINE Vec butterflies(Vec x, int64_t block) {
  if constexpr (Distance < kLanes) {
    if (Distance >= block) return x;
    const Vec other = shuffle<partner<Distance>>(x, x);
    return butterflies<2 * Distance>(other + (lane_numbers() & Distance ? -x : x), block);
  } else {
    return x;
  }
}

// The Hadamard transform, in place. `x` is padded with zeros to whole vectors.
inline void hadamard(float* x, int64_t dim) {
  const int64_t block = dim & -dim;
  const float norm = 1 / std::sqrt(static_cast<float>(block));
  for (int64_t d = 0; d < dim; d += kLanes) {
    Vec scaled = load(x + d) * norm;
    keep_in_register(scaled);  // Fused into a sum, equal numbers would not cancel.
    store(x + d, butterflies(scaled, block));
  }
  for (int64_t distance = kLanes; distance < block; distance *= 2) {
    for (int64_t d = 0; d < dim; d += kLanes) {
      if (d & distance) continue;
      const Vec a = load(x + d), b = load(x + d + distance);
      store(x + d, a + b), store(x + d + distance, a - b);
    }
  }
}

constexpr float kNegligible = 0x1p-100f, kLargest = 0x1p126f;
constexpr float kInt8Peaks[] = {127};
constexpr float kInt4Peaks[] = {7, 7.35f, 7.7f, 8, 8.35f, 8.7f, 9.05f, 9.4f};

// Writes `count` codes of `Width` bits with `put(i, codes, how_many)`, and returns their scale.
// A whole vector may be read past the end of `x`.
template <int Width, int Tries, typename F>
INLINE float to_integers(const float* x, int64_t count, const float (&peaks)[Tries], F put) {
  auto at = [&](int64_t i) {
    return lane_numbers() < static_cast<int32_t>(count - i) ? load(x + i) : Vec{};
  };
  Vec highest = {}, deepest = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    highest = larger(highest, at(i)), deepest = larger(deepest, -at(i));
  }
  const float high = largest(highest), deep = largest(deepest), peak = high >= deep ? high : -deep;
  const float size = std::abs(peak);
  const float inverse = size < kNegligible ? 0 : size > kLargest ? NAN : -1 / peak;
  auto codes_at = [](Vec unit, float factor) {
    constexpr float kRounder = 0x1.8p23f, kMost = (1 << (Width - 1)) - 1;
    const Vec clipped = -larger(splat(-kMost), -larger(splat(-kMost - 1), unit * factor));
    return clipped + kRounder - kRounder;
  };

  Vec length = {}, along[Tries] = {}, squares[Tries] = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec unit = at(i) * inverse;
    length += unit * unit;
    UNROLL for (int t = 0; t < Tries; ++t) {
      const Vec codes = codes_at(unit, peaks[t]);
      along[t] += codes * unit, squares[t] += codes * codes;
    }
  }
  int best = 0;
  if constexpr (Tries > 1) {
    float best_fit = 0;
    UNROLL for (int t = 0; t < Tries; t += 4) {
      const Quad dots = sums({along[t], along[t + 1], along[t + 2], along[t + 3]});
      const Quad fits =
          dots * dots / sums({squares[t], squares[t + 1], squares[t + 2], squares[t + 3]});
      for (int i = 0; i < 4; ++i) {
        best = fits[i] > best_fit ? t + i : best;
        best_fit = std::max(best_fit, fits[i]);
      }
    }
  }
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints codes = __builtin_convertvector(codes_at(at(i) * inverse, peaks[best]), Ints);
    put(i, __builtin_convertvector(codes, Bytes), std::min<int64_t>(count - i, kLanes));
  }
  return -peak * (sum(length) / std::max(1.f, sum(along[best])));
}

// Each of these writes the codes of a vector that is padded with zeros, and returns the word of
// its scales. They leave `x` changed.

inline uint32_t encode_int8(float* x, int64_t dim, uint8_t* to) {
  hadamard(x, dim);
  const float scale = to_integers<8>(x, dim, kInt8Peaks, [&](int64_t i, Bytes codes, int64_t n) {
    std::memcpy(to + i, &codes, n);
  });
  return read<uint32_t>(&scale);
}

inline uint32_t encode_int4(float* x, int64_t dim, uint8_t* to) {
  hadamard(x, dim);
  uint32_t scales = 0;
  for (int half = 0; half < 2; ++half) {
    auto put = [&](int64_t i, Bytes codes, int64_t n) {
      Bytes both = {};
      if (half) std::memcpy(&both, to + i, n);
      both |= half ? codes << 4 : codes & 15;
      std::memcpy(to + i, &both, n);
    };
    const float scale = to_integers<4>(x + half * dim / 2, dim / 2, kInt4Peaks, put);
    scales |= (read<uint32_t>(&scale) + (scale == scale ? 0x8000 : 0)) >> 16 << 16 * half;
  }
  return scales;
}

inline uint32_t encode_fp8(float* x, int64_t dim, uint8_t* to) {
  Vec powers = splat(kNegligible);
  for (int64_t d = 0; d < dim; d += kLanes) {
    powers = larger(powers, (Vec)((Bits)load(x + d) & 0x7f800000));
  }
  const float scale = largest(powers) * 0x1p-7f;
  for (int64_t d = 0; d < dim; d += kLanes) store(x + d, load(x + d) * (1 / scale));
  narrow(x, dim, reinterpret_cast<Float8*>(to));
  return read<uint32_t>(&scale);
}

}  // namespace paged
