// x @ w.T in float32, for each of several matrices w. This deals the work out to the methods.
#pragma once

#include <map>
#include <vector>

#include "float_matmul.h"
#include "integer_matmul.h"
#include "team.h"

namespace paged {

// Rows of activations, and the matrices that multiply them.
struct Matmuls {
  const float* x;
  int64_t rows;
  std::vector<Strip> wholes;
};

// The rows up to the last that differs from the one before it. A step is padded with copies of
// one token, so this lets a large shape serve a small batch at little more than its own cost.
inline int64_t distinct_rows(const float* x, int64_t rows, int64_t depth) {
  auto row = [&](int64_t m) { return x + m * depth; };
  while (rows > 1 && !std::memcmp(row(rows - 1), row(rows - 2), depth * sizeof(float))) --rows;
  return rows;
}

// A method takes the activations in blocks of up to kBlockRows, and has:
//   packed_floats(rows, depth)          the room that such a block takes in the method's own form
//   pack(x, rows, depth, m, packed)     puts its kPackedRows rows from row m into that form
//   run(packed, rows, strip)            multiplies it by up to kStripRows rows of weights
template <typename Method>
void multiply(ffi::ThreadPool& threads, const std::vector<Matmuls>& all, int64_t depth,
              Method method) {
  struct Packing {
    const float* x;
    int64_t rows, first, packed_at;
  };
  struct Task {
    int64_t packed_at, rows;
    Strip strip;
  };
  std::vector<Packing> packings;
  std::vector<Task> tasks;
  std::vector<int64_t> distinct;
  int64_t size = 0, work = 0;
  for (const Matmuls& each : all) {
    distinct.push_back(distinct_rows(each.x, each.rows, depth));
    for (int64_t m = 0; m < distinct.back(); m += Method::kBlockRows) {
      const int64_t rows = std::min(Method::kBlockRows, distinct.back() - m);
      for (int64_t first = 0; first < rows; first += Method::kPackedRows) {
        packings.push_back({each.x + m * depth, rows, first, size});
      }
      for (const auto& [w, y, y_pitch] : each.wholes) {
        for (int64_t n = 0; n < w.rows; n += Method::kStripRows) {
          const Matrix part = w.part(n, std::min(Method::kStripRows, w.rows - n));
          tasks.push_back({size, rows, {part, y + m * y_pitch + n, y_pitch}});
        }
        work += rows * w.rows * depth;
      }
      size += round_up(Method::packed_floats(rows, depth), kCacheLine / sizeof(float));
    }
  }

  thread_local Scratch scratch;
  float* packed = scratch.floats(size);
  parallel_for(threads, packings.size(), 4 * size, [&](int64_t index) {
    const auto [x, rows, first, at] = packings[index];
    method.pack(x, rows, depth, first, packed + at);
  });
  parallel_for(threads, tasks.size(), work, [&](int64_t index) {
    method.run(packed + tasks[index].packed_at, tasks[index].rows, tasks[index].strip);
  });
  for (size_t i = 0; i < all.size(); ++i) {
    for (const auto& [w, y, y_pitch] : all[i].wholes) {
      for (int64_t m = distinct[i]; m < all[i].rows; ++m) {
        std::copy_n(y + (distinct[i] - 1) * y_pitch, w.rows, y + m * y_pitch);
      }
    }
  }
}

// The activations of a matmul. Where the CPU multiplies bfloat16 itself, they may come in that.
// Each two then count as one lane's worth, in the activations and in the matrices alike.
struct Activations {
  explicit Activations(Buffer x)
      : rows(extent("x", x, 0)),
        depth(extent("x", x, 1)),
        in_pairs(kMultipliesBFloat16 && x.element_type() == ffi::BF16 && depth % 2 == 0),
        width(in_pairs ? depth / 2 : depth),
        data(in_pairs ? static_cast<const float*>(shaped("x", x, {rows, depth}))
                      : array<ffi::F32>("x", x, {rows, depth})) {}

  // The matrix in a buffer whose shape is `leading`, and then a row as deep as these.
  Matrix matrix_in(Buffer buffer, int32_t kind, const std::vector<int64_t>& leading) const {
    Matrix w = matrix(buffer, kind, leading, depth);
    require(!in_pairs || w.format == Format::kBFloat16, "a matrix", "has the wrong dtype");
    w.depth = width;
    return w;
  }

  const int64_t rows, depth;
  const bool in_pairs;
  const int64_t width;  // Of a row, in floats or pairs.
  const float* const data;
};

// Chooses the method for matrices of one `weight_bound`. `rows` must follow from the shapes alone.
inline void multiply_alike(ffi::ThreadPool& threads, const std::vector<Matmuls>& all,
                           const Activations& x, int weight_bound, int64_t rows) {
  if (weight_bound) return multiply(threads, all, x.width, InIntegers{weight_bound});
  auto with_lanes = [&](auto lanes) {
    using Lanes = decltype(lanes);
    rows <= kFewRows ? multiply(threads, all, x.width, FewRows<Lanes>{})
                     : multiply(threads, all, x.width, ManyRows<Lanes>{});
  };
#ifdef __AVX512BF16__
  if (x.in_pairs) return with_lanes(BFloat16Pairs{});
#endif
  with_lanes(Floats{});
}

inline void matmul(ffi::ThreadPool threads, Buffer x_in, ffi::RemainingArgs matrices,
                   ffi::Span<const int32_t> kinds, ffi::RemainingRets results) {
  const Activations x(x_in);
  require(matrices.size() == results.size(), "each matrix", "needs one result");
  require(matrices.size() == kinds.size(), "each matrix", "needs one kind");
  std::map<int, std::vector<Strip>> by_bound;  // Each has its own form of the activations.
  for (size_t i = 0; i < matrices.size(); ++i) {
    const Buffer weights = *matrices.get<Buffer>(i);
    const Matrix w = x.matrix_in(weights, kinds[i], {extent("a matrix", weights, 0)});
    float* y = array<ffi::F32>("a result", **results.get<Buffer>(i), {x.rows, w.rows});
    by_bound[w.weight_bound].push_back({w, y, w.rows});
  }
  for (const auto& [weight_bound, wholes] : by_bound) {
    multiply_alike(threads, {{x.data, x.rows, wholes}}, x, weight_bound, x.rows);
  }
}

}  // namespace paged
