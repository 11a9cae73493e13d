// The matmul of each row with the one matrix that it chose. No other matrix is read.
#pragma once

#include <vector>

#include "matmul.h"

namespace paged {

inline void grouped_matmul(ffi::ThreadPool threads, Buffer x_in, Buffer matrices, Buffer chosen_in,
                           int32_t kind, Output result) {
  const Activations x(x_in);
  const int64_t rows = x.rows, width = x.width;
  const int64_t count = extent("a matrix", matrices, 0), outputs = extent("a matrix", matrices, 1);
  const Matrix stacked = x.matrix_in(matrices, kind, {count, outputs});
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
  float *sorted_x = scratch.floats(size * (width + outputs)), *sorted_y = sorted_x + size * width;
  std::vector<Matmuls> groups;
  for (int64_t i = 0; i < size; ++i) {
    std::copy_n(x.data + order[i] * width, width, sorted_x + i * width);
    if (i == 0 || chosen[order[i]] != chosen[order[i - 1]]) {
      const Matrix own = stacked.part(chosen[order[i]] * outputs, outputs);
      groups.push_back({sorted_x + i * width, 0, {{own, sorted_y + i * outputs, outputs}}});
    }
    ++groups.back().rows;
  }
  multiply_alike(threads, groups, x, stacked.weight_bound, ceil_div(rows, count));
  for (int64_t i = 0; i < size; ++i) {
    std::copy_n(sorted_y + i * outputs, outputs, y + order[i] * outputs);
  }
}

}  // namespace paged
