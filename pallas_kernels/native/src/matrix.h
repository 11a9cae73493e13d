// A matrix of weights in any form, as the few functions that read its rows.
#pragma once

#include <numeric>
#include <vector>

#include "blocks.h"
#include "operands.h"
#include "scratch.h"
#include "tiles.h"

namespace paged {

using FourRows = const uint8_t* const (&)[4];

// y[m][i] = x[m] . w[i], where `x` is [rows, round_up(depth, kLanes)]. It asks for the four rows at
// `ahead` meanwhile, since four short streams defeat the hardware's prefetcher.
using Dots = void(const float* x, int64_t rows, FourRows w, int64_t depth, uintptr_t ahead,
                  Quad* y);

struct Encoding {
  int64_t weights, bytes;  // In a block. A plain number is a block of one.
  void (*widen)(const uint8_t* from, int64_t count, float* to);  // It writes whole vectors.
  Dots *dots, *lone_dots;  // The second is for one row, and may round in another order.
};

struct Matrix {
  const uint8_t* data;
  int64_t rows, depth;
  const Encoding* encoding;

  int64_t bytes(int64_t weights) const { return weights / encoding->weights * encoding->bytes; }
  const uint8_t* at(int64_t row, int64_t k = 0) const { return data + bytes(row * depth + k); }
  Matrix part(int64_t first, int64_t count) const { return {at(first), count, depth, encoding}; }
};

constexpr int kTileDots = kRegisters == 32 ? 4 : 3;

// `step_bytes` is what four rows of the stored matrix have for each vector of the depth.
template <typename T>
INLINE void dot_tiles(const float* x, int64_t rows, const T* const (&w)[4], int64_t depth,
                      uintptr_t ahead, int64_t step_bytes, Quad* y) {
  const int64_t pitch = round_up(depth, kLanes);
  auto meanwhile = [&, step = ceil_div(step_bytes, ceil_div(rows, kTileDots))](int64_t) {
    prefetch(ahead, step_bytes);
    ahead += step;
  };
  for (int64_t m = 0; m < rows; m += kTileDots) {
    with_constant<kTileDots>(rows - m, [&](auto tile_rows) {
      Quad dots[tile_rows()];
      dot_tile(x + m * pitch, pitch, w, depth, dots, meanwhile);
      std::copy_n(dots, tile_rows(), y + m);
    });
  }
}

template <typename T>
struct Plain {
  static const T* numbers(const uint8_t* from) { return reinterpret_cast<const T*>(from); }

  static void widen_row(const uint8_t* from, int64_t count, float* to) {
    widen(numbers(from), count, to);
  }

  static void dots(const float* x, int64_t rows, FourRows w, int64_t depth, uintptr_t ahead,
                   Quad* y) {
    const T* const four[] = {numbers(w[0]), numbers(w[1]), numbers(w[2]), numbers(w[3])};
    dot_tiles(x, rows, four, depth, ahead, 4 * kLanes * sizeof(T), y);
  }

  static constexpr Encoding kEncoding{1, sizeof(T), widen_row, dots, dots};
};

// Unpacking costs more than a row's sums, so several rows of `x` share it through the L1 cache.
inline void dots_through_floats(const Encoding& encoding, const float* x, int64_t rows, FourRows w,
                                int64_t depth, uintptr_t ahead, Quad* y) {
  thread_local Scratch scratch;
  const int64_t pitch = depth + kCacheLine / sizeof(float);  // Rows in different sets.
  float* wide = scratch.floats(4 * pitch);
  for (int i = 0; i < 4; ++i) encoding.widen(w[i], depth, wide + i * pitch);
  const float* const four[] = {wide, wide + pitch, wide + 2 * pitch, wide + 3 * pitch};
  const int64_t step_bytes = ceil_div(4 * kLanes * encoding.bytes, encoding.weights);
  dot_tiles(x, rows, four, depth, ahead, step_bytes, y);
}

template <typename Block>
struct InBlocks {
  FLATTEN static void widen_row(const uint8_t* from, int64_t count, float* to) {
    for (int64_t k = 0; k < count; k += Block::kWeights, from += Block::kBytes) {
      const Block block(from);
      UNROLL for (int first = 0; first < Block::kWeights; first += Block::kGroup) {
        each_vector(block, first, [&](int i, Vec weights) { store(to + k + i, weights); });
      }
    }
  }

  static void dots(const float* x, int64_t rows, FourRows w, int64_t depth, uintptr_t ahead,
                   Quad* y) {
    dots_through_floats(kEncoding, x, rows, w, depth, ahead, y);
  }

  FLATTEN static void lone_dots(const float* x, int64_t, FourRows w, int64_t depth, uintptr_t ahead,
                                Quad* y) {
    Vec acc[4] = {};
    for (int64_t k = 0, at = 0; k < depth; k += Block::kWeights, at += Block::kBytes) {
      prefetch(ahead + 4 * at, 4 * Block::kBytes);
      const Block a(w[0] + at), b(w[1] + at), c(w[2] + at), d(w[3] + at);
      for (int first = 0; first < Block::kWeights; first += Block::kGroup) {
        acc[0] = add_group(a, first, x + k, acc[0]);
        acc[1] = add_group(b, first, x + k, acc[1]);
        acc[2] = add_group(c, first, x + k, acc[2]);
        acc[3] = add_group(d, first, x + k, acc[3]);
      }
    }
    *y = sums(acc);
  }

  static constexpr Encoding kEncoding{Block::kWeights, Block::kBytes, widen_row, dots, lone_dots};
};

// `kind` is GGUF's number for a type of block, or 0 for plain numbers of `dtype`.
inline const Encoding* encoding_of(int32_t kind, ffi::DataType dtype) {
  if (kind == 0 && dtype == ffi::F32) return &Plain<float>::kEncoding;
  if (kind == 0 && dtype == ffi::BF16) return &Plain<BFloat16>::kEncoding;
  require(dtype == ffi::F16, "a matrix", "has the wrong dtype");
  static constexpr std::pair<int32_t, const Encoding*> kEncodings[] = {
      {0, &Plain<Float16>::kEncoding},   {2, &InBlocks<Q4_0>::kEncoding},
      {3, &InBlocks<Q4_1>::kEncoding},   {6, &InBlocks<Q5_0>::kEncoding},
      {7, &InBlocks<Q5_1>::kEncoding},   {8, &InBlocks<Q8_0>::kEncoding},
      {10, &InBlocks<Q2_K>::kEncoding},  {11, &InBlocks<Q3_K>::kEncoding},
      {12, &InBlocks<Q4_K>::kEncoding},  {13, &InBlocks<Q5_K>::kEncoding},
      {14, &InBlocks<Q6_K>::kEncoding},  {20, &InBlocks<IQ4_NL>::kEncoding},
      {23, &InBlocks<IQ4_XS>::kEncoding}};
  for (const auto& [number, encoding] : kEncodings) {
    if (number == kind) return encoding;
  }
  throw std::invalid_argument("a matrix has an unknown type of block");
}

// All the rows of a buffer whose shape is `leading`, and then a row of `depth` weights.
inline Matrix matrix(Buffer x, int32_t kind, std::vector<int64_t> leading, int64_t depth) {
  const Encoding* encoding = encoding_of(kind, x.element_type());
  const int64_t rows =
      std::accumulate(leading.begin(), leading.end(), int64_t{1}, std::multiplies());
  leading.push_back(depth / encoding->weights);
  if (kind != 0) leading.push_back(encoding->bytes / sizeof(Float16));
  const auto shape = x.dimensions();
  require(depth % encoding->weights == 0 &&
              std::equal(shape.begin(), shape.end(), leading.begin(), leading.end()),
          "a matrix", "has the wrong shape");
  return {static_cast<const uint8_t*>(x.untyped_data()), rows, depth, encoding};
}

}  // namespace paged
