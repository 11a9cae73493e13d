// A matrix of weights in any form, and the part of a matmul that one task computes.
#pragma once

#include <numeric>
#include <vector>

#include "blocks.h"
#include "operands.h"

namespace paged {

struct Matrix {
  const uint8_t* data;
  int64_t rows, depth, row_bytes;
  int32_t kind;      // GGUF's number for its type of block,
  int weight_bound;  // and that type's. Both are 0 for plain numbers,
  Format format;     // which have this format.

  const uint8_t* row(int64_t index) const { return data + index * row_bytes; }
  Matrix part(int64_t first, int64_t count) const {
    return {row(first), count, depth, row_bytes, kind, weight_bound, format};
  }
};

// Some rows of one matrix, and where their columns of the result begin.
struct Strip {
  Matrix w;
  float* y;
  int64_t y_pitch;
};

// All the rows of a buffer whose shape is `leading`, and then a row of `depth` weights.
inline Matrix matrix(Buffer x, int32_t kind, std::vector<int64_t> leading, int64_t depth) {
  const ffi::DataType dtype = x.element_type();
  require(dtype == ffi::F16 || (kind == 0 && (dtype == ffi::F32 || dtype == ffi::BF16)), "a matrix",
          "has the wrong dtype");
  const Format format = dtype == ffi::F32    ? Format::kFloat32
                        : dtype == ffi::BF16 ? Format::kBFloat16
                                             : Format::kFloat16;
  // A plain number counts as a block of one.
  int64_t block_weights = 1, block_bytes = ffi::ByteWidth(dtype);
  int weight_bound = 0;
  if (kind != 0) {
    with_block_type(kind, [&](auto named) {
      using Block = typename decltype(named)::Type;
      block_weights = Block::kWeights, block_bytes = Block::kBytes;
      weight_bound = Block::kWeightBound;
    });
  }
  const int64_t blocks = depth / block_weights;
  const int64_t rows =
      std::accumulate(leading.begin(), leading.end(), int64_t{1}, std::multiplies());
  // Blocks lie in runs of whole words. See `BlockType.words_shape`.
  const int64_t run = block_bytes % 2 == 0 ? 1 : blocks % 2 == 0 ? 2 : blocks;
  const int64_t run_bytes = round_up(run * block_bytes, sizeof(Float16)), runs = blocks / run;
  leading.push_back(runs);
  if (kind != 0) leading.push_back(run_bytes / sizeof(Float16));
  const auto shape = x.dimensions();
  require(depth % block_weights == 0 &&
              std::equal(shape.begin(), shape.end(), leading.begin(), leading.end()),
          "a matrix", "has the wrong shape");
  const auto* data = static_cast<const uint8_t*>(x.untyped_data());
  return {data, rows, depth, runs * run_bytes, kind, weight_bound, format};
}

}  // namespace paged
