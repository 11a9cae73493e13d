// The product of each row with the one matrix that it chose. No other matrix is read.
#pragma once

#include <vector>

#include "product.h"

namespace paged {

inline void grouped_product(ffi::ThreadPool threads, Buffer x_in, Buffer matrices, Buffer chosen_in,
                            int32_t kind, Output result) {
  const int64_t rows = extent("x", x_in, 0), depth = extent("x", x_in, 1);
  const int64_t count = extent("a matrix", matrices, 0), outputs = extent("a matrix", matrices, 1);
  const float* x = array<ffi::F32>("x", x_in, {rows, depth});
  const Matrix stacked = matrix(matrices, kind, {count, outputs}, depth);
  const int32_t* chosen = array<ffi::S32>("chosen", chosen_in, {rows});
  float* y = array<ffi::F32>("a result", *result, {rows, outputs});

  std::vector<int64_t> order;  // The rows, by their matrix.
  for (int64_t m = 0; m < rows; ++m) {
    if (0 <= chosen[m] && chosen[m] < count) {
      order.push_back(m);
    } else {
      std::fill_n(y + m * outputs, outputs, 0.f);
    }
  }
  std::stable_sort(order.begin(), order.end(),
                   [&](auto a, auto b) { return chosen[a] < chosen[b]; });

  thread_local Scratch scratch;
  const int64_t size = order.size();
  float *sorted_x = scratch.floats(size * (depth + outputs)), *sorted_y = sorted_x + size * depth;
  std::vector<Products> groups;
  for (int64_t i = 0; i < size; ++i) {
    std::copy_n(x + order[i] * depth, depth, sorted_x + i * depth);
    if (i == 0 || chosen[order[i]] != chosen[order[i - 1]]) {
      const Matrix own = stacked.part(chosen[order[i]] * outputs, outputs);
      groups.push_back({sorted_x + i * depth, 0, {{own, sorted_y + i * outputs, outputs}}});
    }
    ++groups.back().rows;
  }
  multiply(threads, groups, depth, method_for(ceil_div(rows, count)));
  for (int64_t i = 0; i < size; ++i) {
    std::copy_n(sorted_y + i * outputs, outputs, y + order[i] * outputs);
  }
}

}  // namespace paged
