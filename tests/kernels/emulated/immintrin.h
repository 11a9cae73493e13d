// The intrinsics that the native kernels use, as plain loops that follow Intel's definitions.
// In place of the compiler's header, it lets any CPU run the AVX-512 builds.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#define asm(...)  // No register here holds 64 bytes.

template <typename T, int Count>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};
template <typename T, int Count>
using Vector = typename VectorOf<T, Count>::Type;

using __m128i = Vector<long long, 2>;
using __m256i = Vector<long long, 4>;
using __m512i = Vector<long long, 8>;
using __m512bh = Vector<uint16_t, 32>;
using __m512 = Vector<float, 16>;

inline __m512i _mm512_cvtepu8_epi32(__m128i x) {
  return (__m512i) __builtin_convertvector((Vector<uint8_t, 16>)x, Vector<int32_t, 16>);
}

inline __m512i _mm512_cvtepi8_epi32(__m128i x) {
  return (__m512i) __builtin_convertvector((Vector<int8_t, 16>)x, Vector<int32_t, 16>);
}

inline __m512 _mm512_permutexvar_ps(__m512i places, __m512 table) {
  __m512 result;
  for (int i = 0; i < 16; ++i) result[i] = table[((Vector<uint32_t, 16>)places)[i] % 16];
  return result;
}

inline __m512i _mm512_cvtepu16_epi32(__m256i x) {
  return (__m512i) __builtin_convertvector((Vector<uint16_t, 16>)x, Vector<int32_t, 16>);
}

inline __m512 _mm512_cvtph_ps(__m256i x) {
  __m512 result;
  for (int i = 0; i < 16; ++i) {
    const int bits = ((Vector<uint16_t, 16>)x)[i];
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                       : exponent     ? std::ldexp(1024.f + fraction, exponent - 25)
                                      : std::ldexp(0.f + fraction, -24);
    result[i] = bits >> 15 ? -size : size;
  }
  return result;
}

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

inline __m512i _mm512_inserti32x4(__m512i x, __m128i part, int place) {
  x[2 * place] = part[0], x[2 * place + 1] = part[1];
  return x;
}

// The other bits are undefined, so they are not zeros here.
inline __m512i _mm512_castsi128_si512(__m128i x) {
  return __m512i{x[0], x[1], -1, -1, -1, -1, -1, -1};
}

inline __m512i _mm512_broadcast_i32x4(__m128i x) {
  return __m512i{x[0], x[1], x[0], x[1], x[0], x[1], x[0], x[1]};
}

inline __m512i _mm512_shuffle_epi8(__m512i table, __m512i places) {
  using Bytes = Vector<uint8_t, 64>;
  Bytes result, from = (Bytes)table, at = (Bytes)places;
  for (int i = 0; i < 64; ++i) result[i] = at[i] & 128 ? 0 : from[i / 16 * 16 + at[i] % 16];
  return (__m512i)result;
}

// The instruction wraps where a sum overflows. Here the sanitizer reports that.
inline __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
  auto result = (Vector<int32_t, 16>)sum;
  const auto x = (Vector<int16_t, 32>)a, y = (Vector<int16_t, 32>)b;
  for (int i = 0; i < 32; ++i) result[i / 2] += x[i] * y[i];
  return (__m512i)result;
}

inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  return _mm512_dpwssd_epi32(__m512i{}, a, b);
}

inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  auto widened = [](uint32_t bits) {
    float x;
    bits <<= 16;
    std::memcpy(&x, &bits, sizeof x);
    return x;
  };
  for (int i = 31; i >= 0; --i) sum[i / 2] += widened(a[i]) * widened(b[i]);
  return sum;
}
