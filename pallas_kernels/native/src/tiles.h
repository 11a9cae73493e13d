// The two register tiles behind every product here, of weights and of attention alike.
// In both, a result's bits depend on its own row and column alone.
#pragma once

#include "formats.h"

namespace paged {

// A prefetch never faults, so these may run past the end of an array.
INLINE void prefetch(uintptr_t address, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + i));
  }
  asm volatile("");  // GCC drops the calls to a function that does nothing but prefetch.
}

INLINE void prefetch(const void* address, int64_t bytes) {
  prefetch(reinterpret_cast<uintptr_t>(address), bytes);
}

constexpr int kDotRows = kRegisters == 32 ? 4 : 2;

// c[r][i] = a[r] . b[i], for `Rows` rows of `a` and four of `b`. The lanes run along the
// contraction, so it suits few rows. Rows of `a` are padded with zeros to whole vectors.
// `meanwhile(k)` can ask for memory a little at a time, so that it arrives during the arithmetic.
template <int Rows, typename T, typename F>
INLINE void dot_tile(const float* a, int64_t a_pitch, const T* const (&b)[4], int64_t depth,
                     Quad (&c)[Rows], F meanwhile) {
  Vec acc[Rows][4] = {};
  auto add = [&](int64_t k, auto load_b) __attribute__((always_inline)) {
    Vec x[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) x[r] = load(a + r * a_pitch + k);
    UNROLL for (int i = 0; i < 4; ++i) {
      const Vec y = load_b(b[i] + k);
      UNROLL for (int r = 0; r < Rows; ++r) acc[r][i] += x[r] * y;
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    meanwhile(k);
    add(k, [](const T* from) { return load(from); });
  }
  if (k < depth) add(k, [&](const T* from) { return load_part(from, depth - k); });
  UNROLL for (int r = 0; r < Rows; ++r) c[r] = sums(acc[r]);
}

// A matrix whose element (i, k) is data[i * pitch + k * step].
struct Strided {
  const float* data;
  int64_t pitch, step;
};

// c[i] = (c[i] if `adding`) + sum over k of a(i, k) b[k], for `Rows` rows of `Width` vectors, where
// `b(k, v)` loads a vector. No lanes are summed, so it suits many columns.
template <int Rows, int Width, typename F>
INLINE void outer_tile(Strided a, F b, int64_t depth, float* c, int64_t c_pitch, bool adding) {
  Vec acc[Rows][Width];
  UNROLL for (int i = 0; i < Rows; ++i) {
    UNROLL for (int v = 0; v < Width; ++v) {
      acc[i][v] = adding ? load(c + i * c_pitch + v * kLanes) : Vec{};
    }
  }
  for (int64_t k = 0; k < depth; ++k) {
    Vec y[Width];
    UNROLL for (int v = 0; v < Width; ++v) y[v] = b(k, v);
    UNROLL for (int i = 0; i < Rows; ++i) {
      const Vec x = splat(a.data[i * a.pitch + k * a.step]);
      UNROLL for (int v = 0; v < Width; ++v) acc[i][v] += x * y[v];
    }
  }
  UNROLL for (int i = 0; i < Rows; ++i) {
    UNROLL for (int v = 0; v < Width; ++v) store(c + i * c_pitch + v * kLanes, acc[i][v]);
  }
}

}  // namespace paged
