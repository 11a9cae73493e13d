// The two register tiles behind every float matmul here, of weights and of attention alike.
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

// Asks for the memory from `lead` bytes on, in order and a little at a time. That is for data which
// is read across its rows, since that defeats the hardware's prefetcher.
class Prefetcher {
 public:
  Prefetcher(const void* from, int64_t lead) : next_(reinterpret_cast<uintptr_t>(from) + lead) {}

  template <int Bytes>
  INLINE void fetch() {
    prefetch(next_, Bytes);
    next_ += Bytes;
  }

  // Makes so many calls of `step` ask for so many bytes.
  void spread(int64_t bytes, int64_t steps) { step_ = ceil_div(bytes, steps); }

  INLINE void step() {
    prefetch(next_, step_);
    next_ += step_;
  }

 private:
  uintptr_t next_;
  int64_t step_ = 0;
};

// What the lanes of a tile's operands hold, and how they multiply. Sums are float32.
struct Floats {
  static INLINE Vec broadcast(const float* from) { return splat(*from); }
  static INLINE Vec add_product(Vec sum, Vec a, Vec b) { return multiply_add(a, b, sum); }
};

#ifdef __AVX512BF16__
constexpr bool kMultipliesBFloat16 = true;

// Two bfloat16 in the place of each float, which one instruction multiplies and adds.
struct BFloat16Pairs {
  static INLINE Vec broadcast(const float* from) { return (Vec)(read<uint32_t>(from) + Bits{}); }
  static INLINE Vec add_product(Vec sum, Vec a, Vec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
};
#else
constexpr bool kMultipliesBFloat16 = false;
#endif

constexpr int kDotRows = kRegisters == 32 ? 4 : 2;

// c[r][i] = a[r] . b[i], for `Rows` rows of `a` and four of `b`. The lanes run along the
// contraction, so it suits few rows. Rows of `a` are padded with zeros to whole vectors.
// `meanwhile(k)` can ask for memory a little at a time, so that it arrives during the arithmetic.
template <int Rows, typename Lanes = Floats, typename T, typename F>
INLINE void dot_tile(const float* a, int64_t a_pitch, const T* const (&b)[4], int64_t depth,
                     Quad (&c)[Rows], F meanwhile) {
  Vec acc[Rows][4] = {};
  auto add = [&](int64_t k, auto load_b) __attribute__((always_inline)) {
    Vec x[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) x[r] = load(a + r * a_pitch + k);
    UNROLL for (int i = 0; i < 4; ++i) {
      const Vec y = load_b(b[i] + k);
      UNROLL for (int r = 0; r < Rows; ++r) acc[r][i] = Lanes::add_product(acc[r][i], x[r], y);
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
template <int Rows, int Width, typename Lanes = Floats, typename F>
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
      const Vec x = Lanes::broadcast(a.data + i * a.pitch + k * a.step);
      UNROLL for (int v = 0; v < Width; ++v) acc[i][v] = Lanes::add_product(acc[i][v], x, y[v]);
    }
  }
  UNROLL for (int i = 0; i < Rows; ++i) {
    UNROLL for (int v = 0; v < Width; ++v) store(c + i * c_pitch + v * kLanes, acc[i][v]);
  }
}

}  // namespace paged
